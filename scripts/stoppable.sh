# shellcheck shell=bash
# Runs a training job so that a signal makes it save. mpirun kills its ranks within a second of
# SIGINT or SIGTERM, which can be too soon. So it gets a session of its own, out of the terminal's
# reach, and is sent SIGUSR1 in their place, which it passes on.

job='' stopping=false interrupted_at=''

signal_job() {
  stopping=true
  [[ -z $job ]] || kill "-$1" "$job" 2>/dev/null || true
}

# Some programs send one signal twice, so only a later SIGINT means that the user will not wait.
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
  # If this shell is killed, the pipe closes unwritten, and the job still stops.
  # shellcheck disable=SC2016
  exec {watcher}> >(exec setsid sh -c 'read -r _ || kill -USR1 "$0"' "$job" &>/dev/null)
  while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done # a signal ends a wait early
  wait "$job" || status=$?
  job=''
  (echo >&"$watcher") 2>/dev/null || true
  exec {watcher}>&-
  return "$status"
}
