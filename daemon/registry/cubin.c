#include "daemon/registry/cubin.h"

#include <elf.h>
#include <string.h>

/* NVIDIA does not publish these numbers. They are what ptxas 12 and 13 write. */
#define SECTION_INFO SHT_LOPROC
#define SECTION_COMPAT (SHT_LOPROC + 0x86)
#define SYMBOL_IS_KERNEL 0x10
#define FORMAT_SIZED 4
#define INFO_STACK 0x12 /* includes the functions that the kernel calls */
#define INFO_PARAMETER 0x17
#define INFO_PARAMETERS_SIZE 0x19
#define INFO_REGISTERS 0x2f
#define INFO_LARGE_PARAMETER 0x45 /* in place of INFO_PARAMETER, if they exceed 4 KiB together */
#define PARAMETER_SIZE_SHIFT 18
#define INFO_MARKS 0x55
#define MARK_SPILL 1
#define COMPAT_SPECIFIC 0x09
#define NEW_ABI 8
#define OLD_FLAG_SPECIFIC 0x800
#define NEW_FLAG_SPECIFIC 0x8

struct bytes {
    const char *data;
    size_t size;
};

/* An entry of an info or compat section. */
struct attribute {
    uint8_t format, kind;
    uint16_t value; /* with FORMAT_SIZED, the size of what follows */
};

/* Copies, as data in a fatbin may be unaligned. Out of bounds, gives zeros and returns false. */
static bool read_at(struct bytes from, uint64_t offset, void *to, size_t size)
{
    bool inside = offset <= from.size && size <= from.size - offset;

    memset(to, 0, size);
    if (inside)
        memcpy(to, from.data + offset, size);
    return inside;
}

static uint32_t word(struct bytes from, size_t index)
{
    uint32_t value;

    read_at(from, index * sizeof value, &value, sizeof value);
    return value;
}

static bool section_at(const struct cubin *cubin, size_t index, Elf64_Shdr *section)
{
    struct bytes file = {cubin->data, cubin->size};
    Elf64_Ehdr header;

    read_at(file, 0, &header, sizeof header);
    return read_at(file, header.e_shoff + index * sizeof *section, section, sizeof *section) &&
           index < header.e_shnum;
}

/* Empty if the section runs past the end of the file. */
static struct bytes contents(const struct cubin *cubin, const Elf64_Shdr *section)
{
    if (section->sh_offset > cubin->size || section->sh_size > cubin->size - section->sh_offset)
        return (struct bytes){"", 0};
    return (struct bytes){cubin->data + section->sh_offset, section->sh_size};
}

static bool next_attribute(struct bytes *rest, struct attribute *attribute, struct bytes *body)
{
    if (!read_at(*rest, 0, attribute, sizeof *attribute))
        return false;
    *body = (struct bytes){rest->data + sizeof *attribute,
                           attribute->format == FORMAT_SIZED ? attribute->value : 0};
    if (body->size > rest->size - sizeof *attribute)
        return false;
    *rest = (struct bytes){body->data + body->size, rest->size - sizeof *attribute - body->size};
    return true;
}

static bool is_whole(const struct cubin *cubin, const Elf64_Ehdr *header)
{
    Elf64_Shdr section;

    for (size_t i = 0; i < header->e_shnum; i++) {
        if (!section_at(cubin, i, &section))
            return false;
        /* Shared memory and the like have a size, but no bytes in the file. */
        bool stored = section.sh_type != SHT_NOBITS && section.sh_type <= SECTION_INFO;
        if (stored && contents(cubin, &section).size != section.sh_size)
            return false;
    }
    return header->e_shnum && header->e_shentsize == sizeof section &&
           header->e_phoff <= cubin->size &&
           (size_t)header->e_phnum * header->e_phentsize <= cubin->size - header->e_phoff;
}

static void read_architecture(struct cubin *cubin, const Elf64_Ehdr *header)
{
    bool old = cubin->old = header->e_ident[EI_ABIVERSION] < NEW_ABI;
    struct attribute attribute;
    Elf64_Shdr section;

    cubin->sm = (uint8_t)(old ? header->e_flags : header->e_flags >> 8);
    cubin->specific = header->e_flags & (old ? OLD_FLAG_SPECIFIC : NEW_FLAG_SPECIFIC);
    for (size_t i = 0; section_at(cubin, i, &section); i++) {
        struct bytes rest = contents(cubin, &section), body;
        while (section.sh_type == SECTION_COMPAT && next_attribute(&rest, &attribute, &body))
            cubin->specific |= attribute.kind == COMPAT_SPECIFIC && attribute.value;
    }
}

bool cubin_is_elf(const char *data, size_t size)
{
    return size >= SELFMAG && memcmp(data, ELFMAG, SELFMAG) == 0;
}

int cubin_open(struct cubin *cubin, const char *data, size_t size, struct error *err)
{
    Elf64_Ehdr header;
    bool has_header = read_at((struct bytes){data, size}, 0, &header, sizeof header);

    *cubin = (struct cubin){data, size};
    if (!cubin_is_elf(data, size) ||
        (has_header && (header.e_machine != EM_CUDA || header.e_ident[EI_CLASS] != ELFCLASS64)))
        return error_set(err, ERR_INVALID,
                         "is not code for a GPU: expected the output of nvcc --cubin or --fatbin");
    if (!is_whole(cubin, &header))
        return error_set(err, ERR_INVALID, "is cut short or damaged");
    if (header.e_type != ET_EXEC)
        return error_set(err, ERR_INVALID, "has not been linked: build it without -dc or -rdc");
    read_architecture(cubin, &header);
    return 0;
}

static bool marks_a_spill(struct bytes marks)
{
    for (size_t i = 0; i < marks.size / sizeof(uint32_t); i += 2) {
        if (word(marks, i) == MARK_SPILL)
            return true;
    }
    return false;
}

/* A parameter's second word starts with its position, and its third has its size. */
static void read_parameter(const struct attribute *attribute, struct bytes body,
                           struct cubin_kernel *kernel)
{
    uint16_t position = (uint16_t)word(body, 1);

    if (position >= kernel->parameter_count)
        kernel->parameter_count = position + 1U;
    if (position < CUBIN_MAX_PARAMETERS)
        kernel->parameter_bytes[position] = attribute->kind == INFO_PARAMETER
                                                ? word(body, 2) >> PARAMETER_SIZE_SHIFT
                                                : (uint16_t)word(body, 2);
}

static void read_parameters(const struct cubin *cubin, size_t code_section,
                            struct cubin_kernel *kernel)
{
    struct attribute attribute;
    Elf64_Shdr section;
    bool has_some = false;

    for (size_t i = 0; section_at(cubin, i, &section); i++) {
        struct bytes rest = contents(cubin, &section), body;
        while (section.sh_type == SECTION_INFO && section.sh_info == code_section &&
               next_attribute(&rest, &attribute, &body)) {
            if (attribute.kind == INFO_PARAMETER || attribute.kind == INFO_LARGE_PARAMETER)
                read_parameter(&attribute, body, kernel);
            has_some |= attribute.kind == INFO_PARAMETERS_SIZE && attribute.value;
        }
    }
    kernel->parameters_known = kernel->parameter_count || !has_some;
}

/*
 * The attributes for registers and stack name their kernel by its symbol's index. Spills are marked
 * in an info section whose sh_info is the kernel's code section.
 */
static void read_resource_usage(const struct cubin *cubin, size_t symbol, size_t code_section,
                                struct cubin_kernel *kernel)
{
    struct attribute attribute;
    Elf64_Shdr section;

    for (size_t i = 0; section_at(cubin, i, &section); i++) {
        struct bytes rest = contents(cubin, &section), body;
        while (section.sh_type == SECTION_INFO && next_attribute(&rest, &attribute, &body)) {
            if (attribute.kind == INFO_REGISTERS && word(body, 0) == symbol)
                kernel->registers = word(body, 1);
            if (attribute.kind == INFO_STACK && word(body, 0) == symbol)
                kernel->stack_bytes = word(body, 1);
            if (attribute.kind == INFO_MARKS && section.sh_info == code_section &&
                marks_a_spill(body))
                kernel->spills = SPILLS_SOME;
        }
    }
}

static const char *name_of(const struct cubin *cubin, const Elf64_Shdr *table,
                           const Elf64_Sym *symbol)
{
    Elf64_Shdr section;

    section_at(cubin, table->sh_link, &section);
    struct bytes names = contents(cubin, &section);
    bool whole = symbol->st_name < names.size &&
                 memchr(names.data + symbol->st_name, 0, names.size - symbol->st_name);
    return whole ? names.data + symbol->st_name : "";
}

static bool find_symbol_table(const struct cubin *cubin, Elf64_Shdr *table)
{
    for (size_t i = 0; section_at(cubin, i, table); i++) {
        if (table->sh_type == SHT_SYMTAB)
            return true;
    }
    return false;
}

bool cubin_imports(const struct cubin *cubin, const char *function)
{
    Elf64_Shdr table;
    Elf64_Sym symbol;

    if (!find_symbol_table(cubin, &table))
        return false;
    for (size_t at = 0; read_at(contents(cubin, &table), at, &symbol, sizeof symbol);
         at += sizeof symbol) {
        if (symbol.st_shndx == SHN_UNDEF && strcmp(name_of(cubin, &table, &symbol), function) == 0)
            return true;
    }
    return false;
}

bool cubin_next_kernel(const struct cubin *cubin, size_t *cursor, struct cubin_kernel *kernel)
{
    Elf64_Shdr table;
    Elf64_Sym symbol;

    if (!find_symbol_table(cubin, &table))
        return false;
    while (read_at(contents(cubin, &table), ++*cursor * sizeof symbol, &symbol, sizeof symbol)) {
        if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_other & SYMBOL_IS_KERNEL) {
            *kernel = (struct cubin_kernel){name_of(cubin, &table, &symbol),
                                            .spills = cubin->old ? SPILLS_UNKNOWN : SPILLS_NONE};
            read_resource_usage(cubin, *cursor, symbol.st_shndx, kernel);
            read_parameters(cubin, symbol.st_shndx, kernel);
            return true;
        }
    }
    return false;
}
