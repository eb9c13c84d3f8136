#include "client/lib/argument.h"

#include <inttypes.h>
#include <string.h>

/* No release will have a larger struct, so a larger `size` means that the caller left it unset. */
#define STRUCT_LIMIT_BYTES 4096

static int check_size(struct api_call *api, const char *name, const size_t *size, size_t least)
{
    if (!size)
        return api_call_fail(api, ERR_INVALID, "the %s is NULL", name);
    if (*size >= least && *size <= STRUCT_LIMIT_BYTES)
        return 0;
    return api_call_fail(api, ERR_INVALID, "%s.size is %zu: expected sizeof(struct ovd_%s)", name,
                         *size, name);
}

int argument_check_struct(struct api_call *api, const char *name, const void *given, size_t least,
                          size_t known)
{
    const size_t *size = given;

    if (check_size(api, name, size, least))
        return ERR_INVALID;
    /* A program built against a newer header may use this library if it asks for nothing new. */
    for (size_t i = known; i < *size; i++)
        if (((const char *)given)[i])
            return api_call_fail(api, ERR_UNSUPPORTED,
                                 "the %s sets a field that libovd " OVD_VERSION " lacks", name);
    return 0;
}

int argument_check_flags(struct api_call *api, const char *name, uint64_t flags, uint64_t known)
{
    if (!(flags & ~known))
        return 0;
    return api_call_fail(api, ERR_UNSUPPORTED,
                         "%s.flags is %#" PRIx64 ": libovd " OVD_VERSION " knows only %#" PRIx64,
                         name, flags, known);
}

int argument_clear_result(struct api_call *api, const char *name, void *result, size_t least)
{
    size_t *size = result;

    if (check_size(api, name, size, least))
        return ERR_INVALID;
    memset(size + 1, 0, *size - sizeof *size);
    return 0;
}

int argument_check_array(struct api_call *api, const char *name, const void *array, size_t count,
                         size_t limit)
{
    if (count > limit)
        return api_call_fail(api, ERR_LIMIT, "%zu %s: expected at most %zu", count,
                             strchr(name, '.') + 1, limit);
    if (count && !array)
        return api_call_fail(api, ERR_INVALID, "%s is NULL, with a count of %zu", name, count);
    return 0;
}

int argument_check_sizes(struct api_call *api, const char *tensor, int rank, const int64_t *sizes)
{
    if (rank < 0 || rank > OVD_MAX_RANK)
        return api_call_fail(api, ERR_INVALID, "tensor '%s' has rank %d: expected 0 to %d", tensor,
                             rank, OVD_MAX_RANK);
    if (rank && !sizes)
        return api_call_fail(api, ERR_INVALID, "tensor '%s' has no sizes", tensor);
    return 0;
}
