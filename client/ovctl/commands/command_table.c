/* The table of ovctl's commands, which drives parsing, dispatch and help. */
#include "client/ovctl/commands/commands.h"

#define ANY SIZE_MAX
#define REVIEW_TIMEOUT_MS (60 * 1000)
#define LONG_TIMEOUT_MS (10 * 60 * 1000)

const struct command command_table[] = {
    {"status", "", 0, 0, "show the daemon's health, policy, devices and counters",
     "This is what `ovctl` does with no command.", status_get, status_print, 0, CONTROL_TIMEOUT_MS},
    {"health", "", 0, 0, "check that the daemon answers, and that its devices make progress",
     "It exits 1 if not, so it can serve as a probe.", health_get, health_print, 0,
     CONTROL_TIMEOUT_MS},
    {"top", "", 0, 0, "watch the calls of each op and shape class",
     "Counts are since the daemon started, and include leased calls. Press q to leave.", top_show,
     top_print, OPTION(ONCE) | OPTION(INTERVAL), CONTROL_TIMEOUT_MS},
    {"events", "", 0, 0, "list the latest denials, restarts and reloads",
     "With --json and --follow, each event is an object on a line of its own.", events_list,
     events_print, OPTION(FOLLOW) | OPTION(STATE), CONTROL_TIMEOUT_MS},
    {"metrics", "", 0, 0, "print the metrics, in Prometheus's format",
     "`ovd --http` serves the same text at /metrics.", metrics_get, metrics_print, 0,
     CONTROL_TIMEOUT_MS},
    {"run", "OP [KEY=VALUE...]", 1, ANY, "run an op once, and show what served it",
     "The keys give the shape of generated inputs, as in `ovctl run rms_norm m=8 n=4096`.\n"
     "With --in and --out, the file's tensors give the shape; keys set scalars and choose outputs.",
     run_op, run_print,
     OPTION(IN) | OPTION(OUT) | OPTION(DEVICE) | OPTION(WAIT) | OPTION(REFERENCE) | OPTION(CHECK) |
         OPTION(SEED),
     LONG_TIMEOUT_MS, .lists_keys = true},
    {"explain", "OP [KEY=VALUE...]", 1, ANY, "show what would serve a shape, and why",
     "It runs and compiles no kernel. OP may be a guard's name, whose keys are m, n, dtype, grad\n"
     "and args. It then lists each class of that guard that the keys match.",
     explain_shape, explain_print, OPTION(DEVICE) | OPTION(USER), CONTROL_TIMEOUT_MS,
     .lists_keys = true},
    {"deny list", "", 0, 0, "list the denials in force, oldest first",
     "A shape in the list can be pasted into run, explain and deny add.", deny_list,
     deny_print_list,
     OPTION(STATE) | OPTION(OP) | OPTION(OVERRIDE) | OPTION(REASON) | OPTION(NEWER) | OPTION(OLDER),
     CONTROL_TIMEOUT_MS},
    {"deny show", "ID", 1, 1, "show one denial and its evidence",
     "The start of an id is enough, if no other begins the same way.", deny_show, deny_print_one,
     OPTION(STATE), CONTROL_TIMEOUT_MS},
    {"deny add", "OVERRIDE [KEY=VALUE...]", 1, ANY, "ban an override, for some shapes or all",
     "A key that is left out matches anything, so no keys bans the whole override.\n"
     "A value may be a range or a list: m=65..128, n=4096.., k=512../128, dtype=bf16,f16.\n"
     "OVERRIDE may be a guard's name, even before any job has used it.\n"
     "`ovctl help explain` lists the keys.",
     deny_add, deny_print_added, OPTION(FOR) | OPTION(NOTE) | OPTION(DRY_RUN), CONTROL_TIMEOUT_MS},
    {"deny rm", "[ID...]", 0, ANY, "remove denials, so that the override is tried again",
     "The first four digits of an id are enough, if no other begins the same way.\n"
     "--override NAME, in place of ids, removes all of that override's.\n"
     "If any id is unknown, nothing is removed. The policy's bans are removed by editing it.",
     deny_remove, deny_print_removed,
     OPTION(OVERRIDE) | OPTION(REASON) | OPTION(NOTE) | OPTION(DRY_RUN), CONTROL_TIMEOUT_MS},
    {"deny repro", "ID [DIR]", 1, 2, "write what is needed to see a denial's failure again",
     "DIR must be new or empty. It gets the override's files as they were, the settings, the "
     "exact\n"
     "call, the denial and a script.\n"
     "For a guard it gets the denial and a Python script. Without DIR, that script is printed.",
     deny_repro, deny_print_repro, OPTION(STATE), CONTROL_TIMEOUT_MS},
    {"fault list", "", 0, 0, "list the fault reports in force, oldest first",
     "Each keeps one shape class isolated for one user, whose process failed while it held a "
     "lease.",
     fault_list, fault_print_list, 0, CONTROL_TIMEOUT_MS},
    {"fault clear", "ID...|--all", 0, ANY,
     "clear fault reports, so that their classes are leased again",
     "The first four digits of an id are enough, if no other begins the same way.\n"
     "If any id is unknown, nothing is cleared.",
     fault_clear, fault_print_cleared, OPTION(ALL), CONTROL_TIMEOUT_MS},
    {"clients", "", 0, 0, "list the clients, their leases and their captured kernels",
     "Only root and the daemon's user see other users' clients.", clients_list, clients_print, 0,
     CONTROL_TIMEOUT_MS},
    {"policy check", "FILE", 1, 1, "check a policy file without applying it",
     "It needs no daemon. The policy may name the shipped overrides and those in --overrides;\n"
     "without that option, those of a running daemon too, and it then shows which of that "
     "daemon's\n"
     "recent shapes would change hands. It warns of rules that can never match.",
     policy_check, policy_print_check, OPTION(OVERRIDES), REVIEW_TIMEOUT_MS},
    {"policy show", "", 0, 0, "print the policy that is in force",
     "That is not the file's text while an edit is refused. `ovctl status` shows its SHA-256.",
     policy_show, policy_print_text, 0, CONTROL_TIMEOUT_MS},
    {"policy reload", "", 0, 0, "make the daemon read its policy and its overrides now",
     "An invalid policy or manifest is an error, and leaves its last good version in force.",
     policy_reload, policy_print_reload, 0, CONTROL_TIMEOUT_MS},
    {"override list", "", 0, 0, "list the daemon's overrides",
     "With --overrides it needs no daemon, and lists what one started that way would load.",
     override_list, override_print_list, OPTION(OVERRIDES), CONTROL_TIMEOUT_MS},
    {"override new", "NAME OP", 2, 2, "write a working override to start from",
     "It makes the folder NAME in the current one, and needs no daemon.", override_new,
     override_print_new, OPTION(BACKEND), LONG_TIMEOUT_MS},
    {"override check", "NAME|DIR [KEY=VALUE...]", 1, ANY,
     "build an override, and put it through its trial",
     "It needs no daemon, and with --arch no GPU. With no keys, it checks the op's sample shapes.\n"
     "Lists and ranges make a sweep, as in m=1..4096 n=128,4096 dtype=bf16,f16.\n"
     "With --in, the file's tensors give the shape, and the kernel is audited on them too.\n"
     "It times the kernel against the reference and the fastest installed override.\n"
     "NAME is an installed override: a shipped one or one in --overrides; without that option, "
     "one\n"
     "of a running daemon's too.",
     override_check, override_print_check,
     OPTION(DEVICE) | OPTION(ARCH) | OPTION(CALL) | OPTION(IN) | OPTION(SEED) | OPTION(POLICY) |
         OPTION(OVERRIDES),
     LONG_TIMEOUT_MS, .lists_keys = true},
    {"shapes", "", 0, 0, "print the shapes that the daemon knows, as a list for warm",
     "There is one for each shape class that it has served, warmed or imported.", shapes_list,
     shapes_print, 0, CONTROL_TIMEOUT_MS},
    {"warm", "FILE", 1, 1, "compile and try a list of shapes, ahead of any call",
     "Each line of FILE is OP KEY=VALUE..., as `ovctl shapes` and `ovctl export` write them, and "
     "-\n"
     "is standard input. Without --device, it warms one device of each model.",
     warm_file, warm_print, OPTION(DEVICE) | OPTION(USER), LONG_TIMEOUT_MS, .lists_keys = true},
    {"export", "FILE", 1, 1, "write the denials and shapes as text, for other nodes",
     "Files from several nodes can be joined with cat or sort -u. - is standard output.",
     export_file, export_print, OPTION(STATE), CONTROL_TIMEOUT_MS},
    {"import", "FILE", 1, 1, "merge the denials and shapes of an exported file",
     "If any line is invalid, nothing is merged. Denials for another device or compiler are kept,\n"
     "but do not apply. - is standard input.",
     import_file, import_print, 0, REVIEW_TIMEOUT_MS},
    {NULL},
};
