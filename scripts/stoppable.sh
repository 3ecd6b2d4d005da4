# shellcheck shell=bash
# Runs a training job so that a signal makes it save a checkpoint. mpirun kills its ranks within a
# second of SIGINT or SIGTERM, which can be too soon. So mpirun runs in its own session, where the
# terminal's signals do not reach it, and is sent SIGUSR1 instead, which it forwards to the ranks.

job='' stopping=false interrupted_at=''

signal_job() {
  stopping=true
  [[ -z $job ]] || kill "-$1" "$job" 2>/dev/null || true
}

# The first SIGINT asks the job to save, and one over a second later terminates it. The delay is
# needed because some programs send each signal twice.
on_interrupt() {
  if ((SECONDS > ${interrupted_at:=$SECONDS} + 1)); then signal_job TERM; else signal_job USR1; fi
}

# Usage: run_stoppable MPIRUN ARGUMENT...
# Returns the job's status. `stopping` is true afterwards if a signal came.
run_stoppable() {
  local status=0 watcher
  trap 'signal_job USR1' USR1 TERM HUP
  trap on_interrupt INT
  trap 'signal_job TERM' QUIT
  setsid "$@" &
  job=$!
  if $stopping; then signal_job USR1; fi
  # If this shell is killed, the watcher sees its pipe close with no data, and tells the job to
  # stop.
  # shellcheck disable=SC2016
  exec {watcher}> >(exec setsid sh -c 'read -r _ || kill -USR1 "$0"' "$job" &>/dev/null)
  while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done # a signal ends a wait early
  wait "$job" || status=$?
  job=''
  (echo >&"$watcher") 2>/dev/null || true
  exec {watcher}>&-
  return "$status"
}
