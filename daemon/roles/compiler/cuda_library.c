#include "daemon/roles/compiler/cuda_library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cuda.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"

/* The status has room for little more than this and the advice. */
#define REASON_BYTES 100

struct search {
    const struct cuda_library *library;
    int major;
    char name[48];
    char reason[REASON_BYTES]; /* why the first file that was tried would not do */
};

static bool try_file(struct search *search, const char *path)
{
    void *handle = dlopen(path, RTLD_NOW);

    if (handle && search->library->take(handle, search->major))
        return true;

    const char *reason = dlerror();
    if (reason && !*search->reason)
        text_copy(search->reason, sizeof search->reason, reason);
    if (handle)
        dlclose(handle);
    return false;
}

/* The folder holds the library, or is one of Python's that may hold NVIDIA's packages. */
static bool try_folder(struct search *search, const char *folder)
{
    const char *name = search->name;
    char *paths[] = {
        alloc_format("%s/%s", folder, name),
        alloc_format("%s/nvidia/cu%d/lib/%s", folder, search->major, name),
        alloc_format("%s/nvidia/%s/lib/%s", folder, search->library->wheel_folder, name),
        /* conda's libraries are in lib, and this is lib/pythonX.Y/site-packages. */
        alloc_format("%s/../site-packages/../../%s", folder, name),
    };
    bool found = false;

    for (size_t i = 0; i < ARRAY_COUNT(paths); i++) {
        found = found || (access(paths[i], F_OK) == 0 && try_file(search, paths[i]));
        free(paths[i]);
    }
    return found;
}

static bool try_major(struct search *search, int major)
{
    const char *list = getenv("OVD_CUDA_PATH");
    char *folders = alloc_string(list ? list : ""), *rest = folders;
    bool found = false;

    search->major = major;
    snprintf(search->name, sizeof search->name, "lib%s.so.%d", search->library->stem, major);
    /* A relative folder would have code loaded from wherever the daemon happened to be started. */
    for (const char *folder; !found && (folder = strtok_r(rest, ":", &rest));)
        found = *folder == '/' && try_folder(search, folder);
    free(folders);
    return found || try_file(search, search->name);
}

int cuda_library_load(const struct cuda_library *library, const char *title, struct error *err)
{
    const int majors[] = {library->preferred_major, 13, 12};
    struct search search = {library};

    for (size_t i = 0; i < ARRAY_COUNT(majors); i++) {
        if ((i == 0 || majors[i] != majors[0]) && try_major(&search, majors[i]))
            return 0;
    }
    return error_set(
        err, ERR_UNSUPPORTED,
        "cannot load %s: %s. Run pip install 'cuda-toolkit[nvrtc,nvjitlink,cudart]==%d."
        "%d.*', or name its folder in OVD_CUDA_PATH",
        title, search.reason, CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
}
