#include "daemon/installed.h"

#include <stdlib.h>

#include "base/file.h"

int installed_overrides(struct registry *registry, char *const *folders, size_t count,
                        struct error *err)
{
    char *shipped = file_beside_program("../share/ovd/overrides");
    int rc = registry_add(registry, shipped, true, err);

    free(shipped);
    if (rc)
        return error_set(err, rc, "cannot read the shipped overrides: %s", err->message);
    for (size_t i = 0; !rc && i < count; i++)
        rc = registry_add(registry, folders[i], false, err);
    return rc ? error_set(err, rc, "--overrides: %s", err->message) : 0;
}
