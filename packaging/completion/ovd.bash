# Completion for ovd and ovctl. Commands, options, ops and keys are read from the programs' own help.

# Offers the lines of the input that start with the word being typed.
_ovd_offer() {
    local line

    while IFS= read -r line; do
        [[ $line == "$current"* ]] && COMPREPLY+=("$line")
    done
    return 0
}

# Prints "--name" or "--name VALUE" for each option in the help.
_ovd_options() {
    sed -En 's/^  (--[a-z-]+( [A-Z][^ ]*)?).*/\1/p' <<<"$help"
}

# Prints the name of an option's value, or nothing if it has none.
_ovd_value_of() {
    _ovd_options | awk -v name="$1" '$1 == name { print $2 }'
}

# Prints a field of each item that a command lists. A stuck daemon must not hold up the prompt.
_ovd_listed() {
    "$program" "${source[@]}" --json --timeout 500ms "${@:2}" 2>/dev/null |
        sed -En "s/^    \"$1\": \"(.*)\",?\$/\\1/p"
}

# Completes what the help calls $1, which may be alternatives, as in NAME|DIR.
_ovd_complete_value() {
    local kind

    for kind in ${1//|/ }; do
        case ${kind%...} in
        FILE | PATH | DIR)
            compopt -o filenames 2>/dev/null
            [[ $kind == DIR ]] && kind='directory' || kind='file'
            mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen -A "$kind" -- "$current")
            ;;
        OP) _ovd_offer < <("$program" help run | sed -En 's/^Keys of ([^,]+),.*/\1/p') ;;
        ID) _ovd_offer < <(_ovd_listed id "${command%% *}" list) ;;
        OVERRIDE) _ovd_offer < <(_ovd_listed name override list) ;;
        esac
    done
}

_ovd_complete_option_value() {
    case $1 in
    --group) _ovd_offer < <(compgen -g) ;;
    --backend | --busy-poll)
        _ovd_offer < <(grep -e "^  $1 " <<<"$help" | grep -Eow 'auto|cuda|host|on|off' | sort -u)
        ;;
    --override) _ovd_complete_value OVERRIDE ;;
    *) _ovd_complete_value "$(_ovd_value_of "$1")" ;;
    esac
}

# $1 is an op, or an override, which is taken to be of the op that its name starts with.
_ovd_complete_key() {
    local keys

    keys=$("$program" help run | awk -v title="Keys of ${1%%.*}," '
        /^Keys of / { wanted = index($0, title) == 1 }
        wanted && /^  [a-z0-9_]+=/')
    if [[ $key ]]; then
        _ovd_offer < <(awk -v start="  $key=" 'index($0, start) == 1 && sub(/.*: /, "") {
            gsub(/, /, "\n"); print }' <<<"$keys")
    else
        compopt -o nospace 2>/dev/null
        _ovd_offer < <(sed -E 's/^  ([^=]+=).*/\1/' <<<"$keys")
    fi
}

# Sets words to those before the cursor, current to the one at it, and key to what precedes its "=".
_ovd_split() {
    local word i

    # Readline makes a word of each "=".
    for ((i = 1; i <= COMP_CWORD; i++)); do
        word=${COMP_WORDS[i]}
        if ((i > 1)) && [[ $word == = || ${COMP_WORDS[i - 1]} == = ]]; then
            words[-1]+=$word
        else
            words+=("$word")
        fi
    done
    current=${words[-1]}
    unset 'words[-1]'
    if [[ $current == *=* ]]; then
        key=${current%%=*} current=${current#*=}
    fi
}

# Sets command and arguments, and help to the command's. Returns 1 until the command is whole.
_ovd_find_command() {
    local word value_follows=

    for word in "${words[@]}"; do
        if [[ $value_follows ]]; then
            [[ $value_follows == --socket ]] && source=(--socket "$word")
            value_follows=
        elif [[ $word == -* ]]; then
            [[ $word == --socket=* ]] && source=("$word")
            [[ $(_ovd_value_of "$word") ]] && value_follows=$word
        elif [[ $command ]] && grep -qxF -e "$command" <<<"$commands"; then
            arguments+=("$word")
        elif [[ $command || $word != help ]]; then
            command+=${command:+ }$word
            # shellcheck disable=SC2086 # A command may be two words.
            grep -qxF -e "$command" <<<"$commands" && help=$("$program" help $command)
        fi
    done
    grep -qxF -e "$command" <<<"$commands"
}

_ovd_complete_argument() {
    local usage kind

    read -ra usage < <(sed -n "s/^Usage: ovctl $command\\(.*\\) \\[OPTION...\\]\$/\\1/p" <<<"$help")
    kind=${usage[${#arguments[@]}]-}
    [[ ! $kind && ${usage[*]} == *...* ]] && kind=${usage[-1]}
    case $kind in
    *KEY=VALUE*) _ovd_complete_key "${arguments[0]-}" ;;
    'NAME|DIR') _ovd_complete_value 'OVERRIDE|DIR' ;;
    *) _ovd_complete_value "${kind//[][]/}" ;;
    esac
}

_ovd() {
    local program=${1/#\~\//$HOME/} words=() current key='' help commands command='' arguments=()
    local source=() whole=

    COMPREPLY=()
    help=$("$program" --help 2>/dev/null) || return 0
    _ovd_split
    commands=$(sed -En '/^Commands:/,/^$/ s/^  ([a-z][a-z-]*( [a-z][a-z-]*)?).*/\1/p' <<<"$help")
    [[ $commands ]] && _ovd_find_command && whole=yes

    if [[ $key == --* ]]; then
        _ovd_complete_option_value "$key"
    elif ((${#words[@]})) && [[ $(_ovd_value_of "${words[-1]}") ]]; then
        _ovd_complete_option_value "${words[-1]}"
    elif [[ $current == -* || ! $commands ]]; then
        _ovd_offer < <(_ovd_options | cut -d' ' -f1)
    elif [[ ! $whole ]]; then
        _ovd_offer < <(awk -v group="$command" '
            group == "" { print $1 } $1 == group { print $2 }' <<<"$commands"$'\nhelp' | grep . | sort -u)
    elif [[ ${words[0]} != help ]]; then
        _ovd_complete_argument
    fi
}

complete -F _ovd ovd ovctl
