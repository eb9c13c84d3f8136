# Turns the Markdown of docs/ into a manual page: headings, paragraphs, lists, tables, code and links.
# Takes the variables name, section, release and date.

BEGIN {
    PAGES["daemon.md"] = "ovd(8)"
    PAGES["ovctl.md"] = "ovctl(1)"
    PAGES["policy.md"] = "ovd-policy(5)"
    print ".\\\" -*- coding: UTF-8 -*-"
    printf ".TH %s %s %s \"ovd %s\" \"ovd manual\"\n", toupper(name), section, date, release
    # No hyphenation: groff's macros restore it from HY after each example.
    print ".nr HY 0\n.nh\n.ad l"
}

# Awks disagree on backslashes in gsub's replacement.
function replace(text, old, new,    done, at) {
    for (done = ""; (at = index(text, old)); text = substr(text, at + length(old)))
        done = done substr(text, 1, at - 1) new
    return done text
}

# roff would print typographic hyphens and quotes, which cannot be pasted into a shell.
function escape(text) {
    text = replace(replace(text, "\\", "\\e"), "-", "\\-")
    text = replace(replace(text, "'", "\\(aq"), "\"", "\\(dq")
    return replace(replace(text, "~", "\\(ti"), "^", "\\(ha")
}

function unlink(text,    done, link, at, label, target) {
    for (done = ""; match(text, /\[([^][`]|`[^`]*`)+\]\([^)]+\)/); ) {
        done = done substr(text, 1, RSTART - 1)
        link = substr(text, RSTART + 1, RLENGTH - 2)
        text = substr(text, RSTART + RLENGTH)
        at = index(link, "](")
        label = substr(link, 1, at - 1)
        target = substr(link, at + 2)
        sub(/#.*/, "", target)
        if (label == target)
            done = done (target in PAGES ? PAGES[target] : target)
        else if (target ~ /\.md$/)
            done = done label " [" (target in PAGES ? PAGES[target] : target) "]"
        else
            done = done label
    }
    return done text
}

function inline(text,    count, pieces, i) {
    count = split(escape(unlink(text)), pieces, "`")
    text = pieces[1]
    for (i = 2; i <= count; i++)
        text = text (i % 2 ? "\\fR" : "\\fB") pieces[i]
    return text
}

function put(line) {
    print (line ~ /^\./ ? "\\&" : "") line
    after_heading = 0
}

function new_paragraph() {
    if (!after_heading)
        print ".PP"
}

# A paragraph is converted whole, since code and links run across lines.
function flush() {
    if (paragraph != "")
        put(inline(paragraph))
    paragraph = ""
}

function heading(macro, title) {
    flush()
    print macro " \"" escape(replace(title, "`", "")) "\""
    after_heading = 1
}

# Tables are too wide for a terminal, so each row becomes a tagged paragraph.
function row(line,    count, cells, i, labelled, printed) {
    count = split(replace(line, "\\|", "\001"), cells, "|") - 1
    for (i = 2; i <= count; i++) {
        gsub(/^ +| +$/, "", cells[i])
        cells[i] = replace(cells[i], "\001", "|")
    }
    if (++rows == 1) {
        for (i = 2; i <= count; i++)
            titles[i] = cells[i]
    } else if (rows > 2) {
        print ".TP"
        put(inline(cells[2]))
        for (i = 3; i <= count; i++) {
            if (cells[i] == "")
                continue
            if (printed++)
                print ".br"
            labelled = titles[i] !~ /^(meaning|does|what)?$/
            put(inline((labelled ? titles[i] ": " : "") cells[i]))
        }
    }
}

/^```/ {
    flush()
    if ((in_code = !in_code))
        new_paragraph()
    print in_code ? ".RS 4\n.EX" : ".EE\n.RE"
    next
}
in_code { put(escape($0)); next }
/^\|/ { flush(); row($0); next }
{ rows = 0 }
/^# / { heading(".SH", "DESCRIPTION"); next }
/^## / { heading(".SH", toupper(substr($0, 4))); next }
/^###+ / { heading(".SS", substr($0, index($0, " ") + 1)); next }
/^$/ { flush(); next }
/^(-|[0-9]+\.) / {
    flush()
    print ".IP " ($1 == "-" ? "\\(bu 2" : $1 " 4")
    paragraph = substr($0, index($0, " ") + 1)
    next
}
{
    if (paragraph == "")
        new_paragraph()
    sub(/^ +/, "")
    paragraph = paragraph (paragraph == "" ? "" : " ") $0
}
END { flush() }
