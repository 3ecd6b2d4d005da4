"""Checks each compiled GPU kernel, on each architecture, against its register and stack budget.

Usage: kernel_resources.py FILE..., on a program or its objects, with cuobjdump on the PATH.
Register spills count as stack.
It also checks that every CUTLASS product is there for both architectures, and uses tensor cores.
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
# These keep a product's 64 by 64 sums in one warp's registers.
SCANS = [f"Scan{name}" for name in ("Pairs", "States", "Outputs")]
SCANS += [f"Scan{name}Backward" for name in ("States", "Pairs", "Keys")]
BUDGETS = {
    "RouterForward": Resources(128, 32),
    "RouterBackward": Resources(128, 0),
    "ActivateBackward": Resources(128, 0),
    "ScanInverse": Resources(128, 0),
} | dict.fromkeys(SCANS, Resources(255, 0))

# A product's one block has all of a multiprocessor's registers.
PRODUCT_BUDGETS = {"sm_80": Resources(255, 0), "sm_90a": Resources(168, 0)}
PRODUCTS = 11  # the alternatives of tile::Product


def cuobjdump(*arguments: str) -> str:
    return subprocess.check_output(["cuobjdump", *arguments], text=True, stderr=subprocess.DEVNULL)


def read_usage(listing: str) -> dict[tuple[str, str], Resources]:
    """Parses `cuobjdump --dump-resource-usage` into resources by architecture and symbol."""
    usage = {}
    for section in listing.split("Fatbin elf code:")[1:]:
        architecture = re.findall(r"arch = (\S+)", section)[0]
        pattern = r"Function (\S*run_(?:warps|tiles)\S*):\s+REG:(\d+) STACK:(\d+)"
        for symbol, registers, stack in re.findall(pattern, section):
            usage[architecture, symbol] = Resources(int(registers), int(stack))
    return usage


def kernel_name(symbol: str) -> str:
    """The name of the struct that a kernel's template is instantiated with."""
    length, rest = re.findall(r"run_\S*?4(?:warp|tile)(\d+)(\S+)", symbol)[0]
    return str(rest[: int(length)])


def instruction_fault(architecture: str, code: str) -> str | None:
    """What is wrong with a product's machine code, if anything."""
    if architecture == "sm_80":
        return None if "HMMA" in code else "does not use tensor cores"
    # A step's four wgmma instructions share one wait, unless ptxas has had to serialise them.
    multiplications, waits = code.count("HGMMA"), code.count("WARPGROUP.DEPBAR")
    if multiplications == 0 or waits * 4 > multiplications:
        return f"has {multiplications} wgmma instructions and {waits} waits for them"
    return None


def main() -> None:
    usage = {
        kernel: (file, used)
        for file in sys.argv[1:]
        for kernel, used in read_usage(cuobjdump("--dump-resource-usage", file)).items()
    }
    errors = []
    for (architecture, symbol), (file, used) in sorted(usage.items()):
        name = kernel_name(symbol)
        budget = BUDGETS.get(name, DEFAULT_BUDGET)
        if "run_tiles" in symbol:
            budget = PRODUCT_BUDGETS[architecture]
            code = cuobjdump("--dump-sass", "--function", symbol, file)
            if fault := instruction_fault(architecture, code):
                errors.append(f"error: {name} on {architecture} {fault}")
        if name in SCANS and "HMMA" not in cuobjdump("--dump-sass", "--function", symbol, file):
            errors.append(f"error: {name} on {architecture} does not use tensor cores")
        if used.registers > budget.registers or used.stack_bytes > budget.stack_bytes:
            errors.append(f"error: {name} on {architecture} uses {used}, over {budget}")
    for wanted in PRODUCT_BUDGETS:
        found = sum(target == wanted and "run_tiles" in symbol for target, symbol in usage)
        if found != PRODUCTS:
            errors.append(f"error: there are {found} of the {PRODUCTS} products for {wanted}")
    if errors:
        sys.exit("\n".join(errors))
    print(f"{len(usage)} compiled kernels are within their budgets")


if __name__ == "__main__":
    main()
