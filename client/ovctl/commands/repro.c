/* ovctl deny repro. */
#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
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

static const char *const NAMES[] = {REPRO_OVERRIDE, REPRO_POLICY, REPRO_CALL, DENIAL_FILE,
                                    SCRIPT_FILE};

struct repro {
    const char *folder;
    json_t *denial;
    json_t *override; /* once it is copied */
    struct call call;
    bool live;
};

static int read_call(struct repro *repro, struct error *err)
{
    json_t *call = json_object_get(repro->denial, "call");
    const char *id = member_string(repro->denial, "id", "");

    if (strcmp(member_string(repro->denial, "reason", ""), "operator") == 0)
        return error_set(err, ERR_UNSUPPORTED,
                         "%s was added by an operator, so it has no failure to reproduce", id);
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

static int fill_folder(struct cli *cli, struct repro *repro, struct error *err)
{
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
static void remove_written(const char *folder, bool existed)
{
    for (size_t i = 0; i < ARRAY_COUNT(NAMES); i++) {
        char *path = alloc_format("%s/%s", folder, NAMES[i]);
        file_remove_tree(path);
        free(path);
    }
    if (!existed)
        rmdir(folder);
}

static json_t *describe(const struct repro *repro)
{
    /* The script's interpreter would take a path that begins with a sign for an option. */
    const char *dot = strchr("-+", *repro->folder) ? "./" : "";
    char *path = alloc_format("%s%s/" SCRIPT_FILE, dot, repro->folder),
         *word = repro_script_quote(path);
    char *command = alloc_format("%s%s", word, repro->live ? " INPUTS.safetensors" : "");
    json_t *files = json_array();

    for (size_t i = 0; i < ARRAY_COUNT(NAMES); i++)
        json_array_append_new(files, json_string(NAMES[i]));

    json_t *answer = json_pack("{sO so so sb so}", "id", json_object_get(repro->denial, "id"),
                               "folder", to_json_text(repro->folder), "files", files, "live",
                               repro->live, "command", to_json_text(command));
    free(command);
    free(word);
    free(path);
    return answer;
}

int deny_repro(struct cli *cli, json_t **answer, struct error *err)
{
    struct repro repro = {.folder = cli->args[1]};
    bool existed = access(repro.folder, F_OK) == 0;
    int rc = deny_show(cli, &repro.denial, err);

    if (!rc)
        rc = read_call(&repro, err);
    if (!rc)
        rc = make_empty_folder(repro.folder, err);
    if (!rc && (rc = fill_folder(cli, &repro, err)))
        remove_written(repro.folder, existed);
    if (!rc)
        *answer = describe(&repro);
    json_decref(repro.override);
    json_decref(repro.denial);
    return rc;
}

void deny_print_repro(const json_t *answer)
{
    static const struct column HEAD[] = {
        {"denial", "id"}, {"folder", "folder"}, {"files", "files"}, {NULL}};

    print_fields(answer, HEAD);
    if (member_is_true(answer, "live")) {
        print_field("live", "It failed on a client's own data, which is not kept, and which");
        print_field("", "generated data cannot stand in for. Save that call's inputs, and the");
        print_field("", "script gives them to `ovctl run --in` under `audit: 100%%`.");
    }
    print_field("command", "%s", member_string(answer, "command", ""));
}
