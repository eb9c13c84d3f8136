#include "daemon/offline/copy.h"

#include <errno.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/children/machine.h"
#include "daemon/denials/archive.h"
#include "daemon/policy/to_proto.h"
#include "daemon/registry/manifest.h"

#define STARTER_NAME "name: starter\n"

static int write_files(const struct override *override, const char *folder, struct error *err)
{
    if (mkdir(folder, 0777))
        return errno == EEXIST
                   ? error_set(err, ERR_SYSTEM, "%s is already there, and is left alone", folder)
                   : error_set(err, ERR_SYSTEM, "cannot make the folder %s: %m", folder);

    int rc = override_write(override, folder, err);
    if (rc)
        file_remove_tree(folder);
    return rc;
}

static int copy(const struct override *override, const char *folder,
                void (*send)(Ovd__Folder *folder), struct error *err)
{
    Ovd__Folder message = OVD__FOLDER__INIT;
    char *names[OVERRIDE_MAX_FILES];
    struct override *written;

    if (write_files(override, folder, err) || override_load(folder, &written, err))
        return err->code;

    Ovd__Override identity = to_proto_override(written);
    for (size_t i = 0; i < written->file_count; i++)
        names[i] = written->files[i].name;
    message.override = &identity;
    message.files = names;
    message.n_files = written->file_count;
    send(&message);
    override_free(written);
    return 0;
}

static int choose_backend(const char *given, enum backend *backend, struct error *err)
{
    struct machine machine;

    for (*backend = 0; *backend < BACKEND_COUNT; ++*backend) {
        if (strcasecmp(given, backend_name(*backend)) == 0)
            return 0;
    }
    if (*given)
        return error_set(err, ERR_INVALID, "--backend: '%.80s' is neither cuda nor host", given);
    if (machine_probe(uv_default_loop(), MACHINE_AUTO, NULL, &machine, err))
        return error_set(err, ERR_SYSTEM, "%s; give --backend", err->message);
    *backend = machine.backend;
    return 0;
}

static int load_starter(const struct op *op, enum backend backend, struct override **starter,
                        struct error *err)
{
    char *starters = file_beside_program("../share/ovd/starters");
    char *folder = alloc_format("%s/%s/%s", starters, op->name, backend_name(backend));
    int rc = override_load(folder, starter, err);

    free(folder);
    free(starters);
    if (rc)
        return error_set(err, ERR_NOT_FOUND, "%s has no starter for the %s back end (%s)", op->name,
                         backend_name(backend), err->message);
    return 0;
}

/* The name is quoted, since YAML would read some valid names, such as null, as no text at all. */
static int rename_starter(struct override *starter, const char *name, struct error *err)
{
    struct override_file *manifest = override_find_file(starter, MANIFEST_NAME);
    char *old = manifest->data, *line = strstr(old, STARTER_NAME);

    if (manifest_check_name(name, err)) {
        text_sanitize(err->message, false);
        return error_set(err, ERR_INVALID, "name: %s", err->message);
    }
    if (line) {
        manifest->data = alloc_format("%.*sname: \"%s\"\n%s", (int)(line - old), old, name,
                                      line + strlen(STARTER_NAME));
        manifest->size = strlen(manifest->data);
        free(old);
    }
    return 0;
}

int copy_starter(const struct registry *registry, const Ovd__NewOverride *request,
                 void (*send)(Ovd__Folder *folder), struct error *err)
{
    struct override *starter;
    enum backend backend;
    const struct op *op;

    if (op_find(request->op, &op, err))
        return error_set(err, ERR_INVALID, "%s", err->message);
    if (registry_find(registry, request->name))
        return error_set(err, ERR_INVALID, "name: '%s' belongs to a shipped override",
                         request->name);
    if (choose_backend(request->backend, &backend, err) || load_starter(op, backend, &starter, err))
        return err->code;

    int rc = rename_starter(starter, request->name, err);
    if (!rc)
        rc = copy(starter, request->name, send, err);
    override_free(starter);
    return rc;
}

int copy_sources(const char *state, const Ovd__RecoverOverride *request,
                 void (*send)(Ovd__Folder *folder), struct error *err)
{
    char *folder = alloc_format("%s/" ARCHIVE_FOLDER "/%s", state, request->hash);
    struct override *kept = NULL;
    int rc = override_load(folder, &kept, err);

    if (rc)
        error_format(err, rc, "cannot read the override's files as they were: %s", err->message);
    else if (strcmp(kept->hash, request->hash) != 0)
        rc = error_set(err, ERR_SYSTEM, "%s: its files have changed since the denial", folder);
    else
        rc = copy(kept, request->folder, send, err);
    override_free(kept);
    free(folder);
    return rc;
}
