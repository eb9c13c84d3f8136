#!/bin/bash
# Prints a manual page, which lowdown makes from Markdown files.
# usage: page.sh LOWDOWN NAME SECTION RELEASE DATE FILE...
# shellcheck disable=SC2016 # The backquotes are Markdown's.
set -euo pipefail
lowdown=$1 name=$2 section=$3 release=$4 date=$5
shift 5

# A terminal cannot follow a link. Keep its label, and name the page that it leads to.
links_to_text() {
    sed -Ez '
        s/\[([a-z-]+\.md)\]\([^)]+\)/\1/g
        s/\[(([^][`]|`[^`]*`)+)\]\(([^)]*\/)?([a-z-]+\.md)[^)]*\)/\1 [\4]/g
        s/\[(([^][`]|`[^`]*`)+)\]\([^)]+\)/\1/g
        s/\bdaemon\.md/ovd(8)/g; s/\bovctl\.md/ovctl(1)/g; s/\bpolicy\.md/ovd-policy(5)/g
        s/\bovd-run\.md/ovd-run(1)/g'
}

# The title becomes DESCRIPTION, and the other headings move up a level. Tables are too wide for
# 80 columns, so each row becomes a definition of its first cell.
lay_out() {
    awk -F ' *[|] *' '
        /^```/ { in_code = !in_code }
        in_code { print; next }
        /^# / { $0 = "## Description" }
        /^## / { $0 = toupper($0) }
        !/^[|]/ { row = 0; sub(/^##/, "\n#"); print; next }
        { gsub(/\\[|]/, "\001") }
        ++row == 1 {
            for (i = 3; i < NF; i++)
                label[i] = $i ~ /^(meaning|effect|does|what)$/ ? "" : $i ": "
        }
        row > 2 {
            printf "%s", $2
            separator = "\n: "
            for (i = 3; i < NF; i++)
                if ($i != "") { printf "%s", separator label[i] $i; separator = "  \n" }
            print "\n"
        }' | tr '\001' '|'
}

# Code is set in bold, since terminals have no Courier. Hyphens and quotes stay ASCII and words
# stay whole, so that they can be pasted into a shell.
tidy_text() {
    sed -E '
        s/\\f(C|\(CR|\[CR\])/\\fB/g
        /^\./! { s/\\?-/\\-/g; s/'\''/\\(aq/g }
        /^\.TH /a .nr HY 0\n.nh\n.ad l'
}

# lowdown 1.0 joins a term to its definition with negative space, which mandoc ignores, and starts
# a paragraph right after a heading, which mandoc warns of.
tidy_paragraphs() {
    sed -Ez '
        s/\n\.LP(\n[^\n]*)\n\.if n \\\n\.sp -1v\n[^\n]*\n[^\n]*\n\.IP "" 5n/\n.TP\1/g
        s/(\n\.S[HS][ \n][^\n]*)\n\.[LP]P\n/\1\n/g'
}

cat "$@" | links_to_text | lay_out |
    "$lowdown" -s -Tman --out-no-smarty --parse-no-metadata --parse-no-intraemph --parse-no-super \
        --parse-no-autolink -M "title=${name^^}" -M "section=$section" -M "date=$date" \
        -M "source=ovd $release" -M "volume=ovd manual" |
    tidy_text | tidy_paragraphs
