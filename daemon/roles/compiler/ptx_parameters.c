#include "daemon/roles/compiler/ptx_parameters.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

/* The kernel's text, from its first parameter to its end, or NULL. The caller frees it. */
static char *copy_entry(const char *ptx, const char *kernel)
{
    char *heading = alloc_format(".entry %s(", kernel);
    const char *start = strstr(ptx, heading);

    if (start)
        start += strlen(heading);
    free(heading);
    if (!start)
        return NULL;

    const char *end = strstr(start, "\n}");
    return alloc_format("%.*s", (int)(end ? (size_t)(end - start) : strlen(start)), start);
}

/* Whether the kernel loads a parameter, and converts that very register to a global address. */
static bool is_used_as_address(const char *body, const char *declaration)
{
    const char *space = strrchr(declaration, ' '), *name = space ? space + 1 : "";
    char *operand = alloc_format(", [%.*s]", (int)strcspn(name, "\r\n"), name);
    const char *load = strstr(body, operand), *loaded = load;
    char source[32];

    free(operand);
    if (!load)
        return false;
    while (loaded > body && *loaded != '%')
        loaded--;
    for (const char *at = load; (at = strstr(at, "cvta.to.global")); at++) {
        if (sscanf(at, "%*[^,], %31[^;]", source) == 1 &&
            strlen(source) == (size_t)(load - loaded) &&
            strncmp(source, loaded, strlen(source)) == 0)
            return true;
    }
    return false;
}

/* Reads a declaration such as ".param .u64 .ptr name". False if it is of another size. */
static bool read_kind(const char *declaration, const char *body, struct parameter *parameter)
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
    else if (strstr(declaration, ".ptr") || is_used_as_address(body, declaration))
        parameter->kind = PARAMETER_POINTER;
    else if (letter != 'b')
        parameter->kind =
            parameter->bytes == sizeof(void *) ? PARAMETER_POINTER_OR_INTEGER : PARAMETER_INTEGER;
    return true;
}

void ptx_parameters_read(const char *ptx, const char *kernel, struct signature *signature)
{
    struct signature typed = *signature;
    char *entry = copy_entry(ptx, kernel), *body = entry, *rest = strsep(&body, ")");
    uint32_t count = 0;

    while (body && rest && count < SIGNATURE_MAX_PARAMETERS &&
           read_kind(strsep(&rest, ","), body, &typed.parameters[count]))
        count++;
    if (!rest && count == signature->count)
        *signature = typed;
    free(entry);
}
