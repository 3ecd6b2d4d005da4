# shellcheck shell=bash
# Completion for bash. To turn it on: source <(conclave completion bash)

_conclave() {
  local typed=${COMP_WORDS[COMP_CWORD]} line
  COMPREPLY=()
  # Bash splits key=value into three words. Its own completion takes the value for a path.
  if [[ $typed == = || ${COMP_WORDS[COMP_CWORD - 1]} == = ]]; then
    compopt -o default
    return
  fi
  while IFS= read -r line; do
    if [[ $line != '<files>' ]]; then
      COMPREPLY+=("$line")
    elif ((${#COMPREPLY[@]} == 0)); then
      compopt -o default
    else
      compopt -o filenames
      mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "$typed")
    fi
  done < <("${1/#\~/$HOME}" complete -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
  if [[ ${COMPREPLY[0]:-} == *= ]]; then compopt -o nospace; fi
}

complete -F _conclave conclave
