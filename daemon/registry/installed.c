#include "daemon/registry/installed.h"

#include <stdlib.h>

#include "base/file.h"

char *installed_folder(void)
{
    return file_beside_program("../share/ovd/overrides");
}

int installed_overrides(struct registry *registry, char *const *folders, size_t count,
                        struct error *err)
{
    char *shipped = installed_folder();
    int rc =
        registry_scan(registry, &(struct registry_folders){shipped, folders, count}, true, err);

    free(shipped);
    return rc;
}
