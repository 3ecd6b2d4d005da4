#compdef conclave
# Completion for zsh. To turn it on, after compinit: source <(conclave completion zsh)

_conclave() {
  if compset -P 1 '*='; then
    _files
    return
  fi
  local -a lines
  local program=${(Q)words[1]}
  lines=(${(f)"$(${program/#\~/$HOME} complete -- "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
  compadd -Q -S '' -- ${(M)lines:#*=}
  compadd -- ${${lines:#*=}:#<files>}
  if (( ${lines[(Ie)<files>]} )); then _files; fi
  (( compstate[nmatches] ))
}

# zsh runs this file as a function if it finds it on fpath.
if [[ $funcstack[1] == _conclave ]]; then _conclave "$@"; else compdef _conclave conclave; fi
