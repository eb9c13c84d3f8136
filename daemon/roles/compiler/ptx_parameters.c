#include "daemon/roles/compiler/ptx_parameters.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

/* The text between the kernel's parentheses, or NULL. The caller frees it. */
static char *copy_list(const char *ptx, const char *kernel)
{
    char *heading = alloc_format(".entry %s(", kernel);
    const char *list = strstr(ptx, heading);

    if (list)
        list += strlen(heading);
    free(heading);
    return list ? alloc_format("%.*s", (int)strcspn(list, ")"), list) : NULL;
}

/* Reads a declaration such as ".param .u64 .ptr name". False if it is of another size. */
static bool read_kind(const char *declaration, struct parameter *parameter)
{
    char letter, bits[4];

    /* A struct is an array of bytes. */
    if (strchr(declaration, '['))
        return true;
    if (sscanf(declaration, " .param .%c%3[0-9]", &letter, bits) != 2 ||
        strtoul(bits, NULL, 10) != 8UL * parameter->bytes)
        return false;
    if (letter == 'f')
        parameter->kind = PARAMETER_FLOAT;
    else if (strstr(declaration, ".ptr"))
        parameter->kind = PARAMETER_POINTER;
    else if (letter != 'b')
        parameter->kind =
            parameter->bytes == sizeof(void *) ? PARAMETER_POINTER_OR_INTEGER : PARAMETER_INTEGER;
    return true;
}

void ptx_parameters_read(const char *ptx, const char *kernel, struct signature *signature)
{
    struct signature typed = *signature;
    char *list = copy_list(ptx, kernel), *rest = list;
    uint32_t count = 0;

    while (rest && count < SIGNATURE_MAX_PARAMETERS &&
           read_kind(strsep(&rest, ","), &typed.parameters[count]))
        count++;
    if (!rest && count == signature->count)
        *signature = typed;
    free(list);
}
