#include "daemon/registry/binary.h"

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "daemon/registry/cubin.h"
#include "daemon/registry/override.h"
#include "proto/reason.h"

/* NVIDIA does not publish the layout of a fatbin. This is what nvcc writes. */
#define FATBIN_MAGIC "\x50\xed\x55\xba"
#define KIND_PTX 1
#define KIND_CUBIN 2
#define FLAG_LZ4 0x2000
#define FLAG_ZSTD 0x8000
#define FLAG_SPECIFIC 0x100000
#define FLAG_FAMILY 0x200000

struct fatbin_header {
    char magic[4];
    uint16_t version, header_size;
    uint64_t size;
};

struct fatbin_entry {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t packed_size, unused_1[2], sm, unused_2[2];
    uint64_t flags, unused_3, unpacked_size;
};

static int damaged(struct error *err)
{
    return error_set(err, ERR_INVALID, "is cut short or damaged");
}

static int add_entry(struct binary *binary, const struct fatbin_entry *entry, const char *data,
                     struct error *err)
{
    struct binary_image image = {.ptx = entry->kind == KIND_PTX,
                                 .sm = (int)entry->sm,
                                 .suffix = entry->flags & FLAG_SPECIFIC ? "a"
                                           : entry->flags & FLAG_FAMILY ? "f"
                                                                        : "",
                                 .data = data,
                                 .size = entry->size,
                                 .unpacked_size = entry->size};
    struct cubin cubin;

    if (binary->count == BINARY_MAX_IMAGES)
        return error_set(err, ERR_INVALID, "holds more than %d images", BINARY_MAX_IMAGES);
    if (entry->flags & (FLAG_LZ4 | FLAG_ZSTD)) {
        image.packing = entry->flags & FLAG_LZ4 ? BINARY_LZ4 : BINARY_ZSTD;
        image.size = entry->packed_size;
        image.unpacked_size = entry->unpacked_size;
    }
    if (image.size > entry->size || entry->sm > UINT16_MAX)
        return damaged(err);
    binary->images[binary->count++] = image;
    return image.ptx || image.packing ? 0 : cubin_open(&cubin, data, image.size, err);
}

static int parse_fatbin(struct binary *binary, const char *data, size_t size, struct error *err)
{
    struct fatbin_header header;
    struct fatbin_entry entry;

    if (size < sizeof header)
        return damaged(err);
    memcpy(&header, data, sizeof header);
    if (header.header_size > size || header.size > size - header.header_size)
        return damaged(err);
    data += header.header_size;
    for (size_t left = header.size; left;) {
        if (left < sizeof entry)
            return damaged(err);
        memcpy(&entry, data, sizeof entry);
        if (entry.header_size < sizeof entry || entry.header_size > left ||
            entry.size > left - entry.header_size)
            return damaged(err);
        if ((entry.kind == KIND_PTX || entry.kind == KIND_CUBIN) &&
            add_entry(binary, &entry, data + entry.header_size, err))
            return ERR_INVALID;
        data += entry.header_size + entry.size;
        left -= entry.header_size + entry.size;
    }
    return binary->count ? 0 : error_set(err, ERR_INVALID, "holds neither machine code nor PTX");
}

static bool is_fatbin(const char *data, size_t size)
{
    return size >= strlen(FATBIN_MAGIC) && memcmp(data, FATBIN_MAGIC, strlen(FATBIN_MAGIC)) == 0;
}

bool binary_has_magic(const char *data, size_t size)
{
    return is_fatbin(data, size) || cubin_is_elf(data, size);
}

int binary_parse(struct binary *binary, const char *data, size_t size, struct error *err)
{
    struct cubin cubin;

    binary->count = 0;
    if (is_fatbin(data, size))
        return parse_fatbin(binary, data, size, err);
    if (cubin_open(&cubin, data, size, err))
        return ERR_INVALID;
    binary->images[binary->count++] = (struct binary_image){.sm = cubin.sm,
                                                            .suffix = cubin.specific ? "a" : "",
                                                            .data = data,
                                                            .size = size,
                                                            .unpacked_size = size};
    return 0;
}

/* Machine code runs on later GPUs of its major version. Plain PTX builds for any later GPU. */
static bool fits(const struct binary_image *image, int sm)
{
    if (*image->suffix == 'a')
        return image->sm == sm;
    return image->sm <= sm && (image->sm / 10 == sm / 10 || (image->ptx && !*image->suffix));
}

static bool is_better(const struct binary_image *image, const struct binary_image *best)
{
    if (image->ptx != best->ptx)
        return best->ptx;
    return image->sm != best->sm ? image->sm > best->sm : *image->suffix == 'a' || !*best->suffix;
}

const struct binary_image *binary_choose(const struct binary *binary, int sm)
{
    const struct binary_image *best = NULL;

    for (size_t i = 0; i < binary->count; i++) {
        if (fits(&binary->images[i], sm) && (!best || is_better(&binary->images[i], best)))
            best = &binary->images[i];
    }
    return best;
}

static void list_images(const struct binary *binary, bool ptx, char *list, size_t size)
{
    const char *lead = ptx ? "PTX for " : "";

    for (size_t i = 0; i < binary->count; i++) {
        const struct binary_image *image = &binary->images[i];
        char item[40];

        if (image->ptx != ptx)
            continue;
        snprintf(item, sizeof item, "%s%s_%d%s", lead, ptx ? "compute" : "sm", image->sm,
                 image->suffix);
        text_append_item(list, size, item);
        lead = "";
    }
}

bool binary_refuses(const struct override *override, int sm, bool allow_ptx,
                    struct failure *failure)
{
    char held[FAILURE_DETAIL_BYTES / 2] = "";

    if (!override->binary)
        return false;

    const struct binary_image *image = binary_choose(override->binary, sm);
    if (image && (!image->ptx || allow_ptx))
        return false;
    list_images(override->binary, false, held, sizeof held);
    list_images(override->binary, true, held, sizeof held);
    failure_set(failure, REASON_NO_NATIVE_CODE,
                "%.40s has no machine code for sm_%d: it holds %s%s", override->source, sm, held,
                image ? "; allow_ptx would have the PTX compiled" : "");
    return true;
}
