"""Checks each compiled GPU kernel, on each architecture, against its register and stack budget.

Usage: kernel_resources.py PROGRAM, with cuobjdump on the PATH. Register spills count as stack.
"""

import re
import subprocess
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    registers: int
    stack_bytes: int


# At 96 registers, a multiprocessor holds 20 warps. The router's stack is used by cosf, for huge
# angles.
DEFAULT_BUDGET = Resources(96, 0)
BUDGETS = {"RouterForward": Resources(128, 32), "RouterBackward": Resources(128, 0)}


def read_usage(listing: str) -> dict[tuple[str, str], Resources]:
    """Parses `cuobjdump --dump-resource-usage` into resources by architecture and kernel."""
    usage = {}
    for section in listing.split("Fatbin elf code:")[1:]:
        architecture = re.findall(r"arch = (\S+)", section)[0]
        pattern = r"Function \S*run_warps\S*?4warp(\d+)(\S+):\s+REG:(\d+) STACK:(\d+)"
        for length, rest, registers, stack in re.findall(pattern, section):
            usage[architecture, rest[: int(length)]] = Resources(int(registers), int(stack))
    return usage


def main() -> None:
    listing = subprocess.check_output(
        ["cuobjdump", "--dump-resource-usage", sys.argv[1]], text=True
    )
    usage = read_usage(listing)
    if not usage:
        sys.exit(f"error: {sys.argv[1]} has no kernels")
    errors = []
    for (architecture, kernel), used in sorted(usage.items()):
        budget = BUDGETS.get(kernel, DEFAULT_BUDGET)
        if used.registers > budget.registers or used.stack_bytes > budget.stack_bytes:
            errors.append(f"error: {kernel} on {architecture} uses {used}, over {budget}")
    if errors:
        sys.exit("\n".join(errors))
    print(f"{len(usage)} compiled kernels are within their budgets")


if __name__ == "__main__":
    main()
