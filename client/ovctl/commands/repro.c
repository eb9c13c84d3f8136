/* ovctl deny repro. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/files/callfile.h"
#include "client/ovctl/files/repro_script.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/settings.h"
#include "client/ovctl/output/to_json.h"

#define DENIAL_FILE "denial.json"
#define SCRIPT_FILE "repro.sh"
#define GUARD_SCRIPT_FILE "repro.py"

static const char *const OVERRIDE_FILES[] = {REPRO_OVERRIDE, REPRO_POLICY, REPRO_CALL,
                                             DENIAL_FILE,    SCRIPT_FILE,  NULL};
static const char *const GUARD_FILES[] = {DENIAL_FILE, GUARD_SCRIPT_FILE, NULL};

struct repro {
    const char *folder;
    json_t *denial;
    json_t *override; /* once it is copied */
    struct call call;
    bool live;
    const char *script; /* only for a guard's denial, which owns it */
    const char *const *files;
};

static int read_script(struct repro *repro, const json_t *guard, struct error *err)
{
    repro->script = member_string(repro->denial, "script", NULL);
    repro->files = GUARD_FILES;
    if (repro->script)
        return 0;
    return error_set(err, ERR_UNSUPPORTED,
                     "%s has no script, or has one that only user %s and operators may read",
                     member_string(repro->denial, "id", ""), member_string(guard, "user", ""));
}

static int read_denial(struct repro *repro, struct error *err)
{
    json_t *call = json_object_get(repro->denial, "call");
    const char *id = member_string(repro->denial, "id", "");

    if (strcmp(member_string(repro->denial, "reason", ""), "operator") == 0)
        return error_set(err, ERR_UNSUPPORTED,
                         "%s was added by an operator, so it has no failure to reproduce", id);
    if (json_is_object(json_object_get(repro->denial, "guard")))
        return read_script(repro, json_object_get(repro->denial, "guard"), err);
    if (!repro->folder)
        return error_set(err, ERR_USAGE, "deny repro needs ID DIR: %s is not a guard's denial", id);
    if (!json_is_object(call) || !json_is_object(json_object_get(repro->denial, "settings")))
        return error_set(err, ERR_UNSUPPORTED,
                         "%s does not record its call: give its shape to `ovctl override check`",
                         id);
    repro->live = member_is_true(repro->denial, "live");
    return callfile_parse(call, &repro->call, err)
               ? error_set(err, ERR_INVALID, "the call of %s: %s", id, err->message)
               : 0;
}

static int make_empty_folder(const char *folder, struct error *err)
{
    struct dirent **entries;
    int rc = file_make_folders(folder, 0777, err);
    int count = rc ? 0 : scandir(folder, &entries, NULL, NULL);

    if (rc || count < 0)
        return rc ? rc : error_set(err, ERR_SYSTEM, "%s: %m", folder);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    /* "." and ".." are two. */
    return count > 2 ? error_set(err, ERR_INVALID, "%s is not empty, and is left alone", folder)
                     : 0;
}

static int copy_override(struct cli *cli, struct repro *repro, struct error *err)
{
    Ovd__RecoverOverride recover = OVD__RECOVER_OVERRIDE__INIT;
    Ovd__OfflineRequest *request = OFFLINE_REQUEST(RECOVER_OVERRIDE, recover_override, &recover);
    json_t *status = NULL, *copied = NULL;
    int rc = cli->options[OPTION_STATE] ? 0 : status_get(cli, &status, err);

    recover.hash = (char *)member_string(repro->denial, "override_hash", "");
    recover.folder = alloc_format("%s/" REPRO_OVERRIDE, repro->folder);
    request->state = (char *)member_string(status, "state", "");
    if (!rc)
        rc = offline_ask(cli, request, "folder", &copied, err);
    repro->override = member_take(copied, "override");
    free(recover.folder);
    json_decref(status);
    return rc;
}

/* It frees `text`. */
static int write_file(const struct repro *repro, const char *name, char *text, struct error *err)
{
    char *path = alloc_format("%s/%s", repro->folder, name);
    int rc = file_replace(path, text, strlen(text), err);

    if (!rc && strcmp(name, SCRIPT_FILE) == 0 && chmod(path, 0755))
        rc = error_set(err, ERR_SYSTEM, "%s: %m", path);
    free(path);
    free(text);
    return rc;
}

/* Keeps every digit of each number, so that a scalar reads back the same. */
static char *json_text(const json_t *value)
{
    char *bare = json_dumps(value, JSON_INDENT(2)), *text = alloc_format("%s\n", bare);

    free(bare);
    return text;
}

static char *policy_text(const struct repro *repro)
{
    json_t *policy = settings_as_policy(json_object_get(repro->denial, "settings")), *value;
    char *text = alloc_format("version: 1\ndefaults:\n  use: [\"%s\"]\n",
                              member_string(repro->override, "name", ""));
    const char *key;

    if (repro->live)
        json_object_set_new(policy, "audit", json_string("100%"));
    json_object_foreach (policy, key, value) {
        char *longer = alloc_format("%s  %s: %s\n", text, key, json_string_value(value));
        free(text);
        text = longer;
    }
    json_decref(policy);
    return text;
}

static int fill_guard_folder(const struct repro *repro, struct error *err)
{
    json_t *denial = json_copy(repro->denial);

    json_object_del(denial, "script");

    int rc = write_file(repro, DENIAL_FILE, json_text(denial), err);
    json_decref(denial);
    return rc ? rc : write_file(repro, GUARD_SCRIPT_FILE, alloc_string(repro->script), err);
}

static int fill_folder(struct cli *cli, struct repro *repro, struct error *err)
{
    if (repro->script)
        return fill_guard_folder(repro, err);
    if (copy_override(cli, repro, err))
        return err->code;

    bool cuda =
        strcmp(member_string(repro->override, "backend", ""), backend_name(BACKEND_CUDA)) == 0;
    if (write_file(repro, REPRO_POLICY, policy_text(repro), err) ||
        write_file(repro, REPRO_CALL, json_text(json_object_get(repro->denial, "call")), err) ||
        write_file(repro, DENIAL_FILE, json_text(repro->denial), err) ||
        write_file(repro, SCRIPT_FILE,
                   repro_script_make(&repro->call, cuda ? BACKEND_CUDA : BACKEND_HOST, repro->live),
                   err))
        return err->code;
    return 0;
}

/* Removes what was written, so that a second try finds the folder as the first did. */
static void remove_written(const struct repro *repro, bool existed)
{
    for (const char *const *name = repro->files; *name; name++) {
        char *path = alloc_format("%s/%s", repro->folder, *name);
        file_remove_tree(path);
        free(path);
    }
    if (!existed)
        rmdir(repro->folder);
}

static json_t *describe(const struct repro *repro)
{
    /* The script's interpreter would take a path that begins with a sign for an option. */
    const char *dot = strchr("-+", *repro->folder) ? "./" : "";
    char *path = alloc_format("%s%s/%s", dot, repro->folder,
                              repro->script ? GUARD_SCRIPT_FILE : SCRIPT_FILE),
         *word = repro_script_quote(path);
    char *command = alloc_format("%s%s%s", repro->script ? "python " : "", word,
                                 repro->live ? " INPUTS.safetensors" : "");
    json_t *files = json_array();

    for (const char *const *name = repro->files; *name; name++)
        json_array_append_new(files, json_string(*name));

    json_t *answer = json_pack("{sO so so sb so}", "id", json_object_get(repro->denial, "id"),
                               "folder", to_json_text(repro->folder), "files", files, "live",
                               repro->live, "command", to_json_text(command));
    free(command);
    free(word);
    free(path);
    return answer;
}

static int write_folder(struct cli *cli, struct repro *repro, json_t **answer, struct error *err)
{
    bool existed = access(repro->folder, F_OK) == 0;
    int rc = make_empty_folder(repro->folder, err);

    if (!rc && (rc = fill_folder(cli, repro, err)))
        remove_written(repro, existed);
    if (!rc)
        *answer = describe(repro);
    return rc;
}

/* A client wrote the script, and it runs with the rights of whoever runs it. */
static void warn_of_author(const json_t *guard)
{
    if (member_integer(guard, "uid") != geteuid())
        print_diagnostic("ovctl: warning: user %s wrote this script: read it before you run it",
                         member_string(guard, "user", ""));
}

int deny_repro(struct cli *cli, json_t **answer, struct error *err)
{
    struct repro repro = {cli->arg_count > 1 ? cli->args[1] : NULL, .files = OVERRIDE_FILES};
    int rc = deny_show(cli, &repro.denial, err);

    if (!rc)
        rc = read_denial(&repro, err);
    if (!rc && repro.folder)
        rc = write_folder(cli, &repro, answer, err);
    else if (!rc)
        *answer =
            json_pack("{sO ss}", "id", json_object_get(repro.denial, "id"), "script", repro.script);
    if (!rc && repro.script)
        warn_of_author(json_object_get(repro.denial, "guard"));
    json_decref(repro.override);
    json_decref(repro.denial);
    return rc;
}

void deny_print_repro(const json_t *answer)
{
    static const struct column HEAD[] = {
        {"denial", "id"}, {"folder", "folder"}, {"files", "files"}, {NULL}};

    /* The script is printed as it is. to_json_text has removed what could harm a terminal. */
    if (member_string(answer, "script", NULL)) {
        fputs(member_string(answer, "script", ""), stdout);
        return;
    }
    print_fields(answer, HEAD);
    if (member_is_true(answer, "live")) {
        print_field("live", "It failed on a client's own data, which is not kept, and which");
        print_field("", "generated data cannot stand in for. Save that call's inputs, and the");
        print_field("", "script gives them to `ovctl run --in` under `audit: 100%%`.");
    }
    print_field("command", "%s", member_string(answer, "command", ""));
}
