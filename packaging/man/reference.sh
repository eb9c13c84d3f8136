#!/bin/sh
# Prints each command's usage and options as Markdown, from the help of the ovctl that is named.
set -eu
ovctl=$1

overview=$("$ovctl" help)
echo "## Command reference"
echo "$overview" | sed -En '/^Commands:/,/^$/ s/^  ([a-z][a-z-]*( [a-z][a-z-]*)?).*/\1/p' |
    while read -r command; do
        # shellcheck disable=SC2086 # A command may be two words.
        help=$("$ovctl" help $command)
        # shellcheck disable=SC2016 # The backquotes are Markdown's.
        echo "$help" | sed -En '
            /^Global options:/q
            s/^Usage: (.*)/\n### \1/
            s/^Options:/| option | meaning |\n|---|---|/
            s/^  (--[a-z-]+( [A-Z][^ ]*)?) +(.*)/| `\1` | \3 |/
            p'
    done
