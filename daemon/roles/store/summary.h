/* The checksums of format 2: one for each record, and a summary of a database's whole contents. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SUMMARY_BYTES 64

struct summary {
    uint64_t origin;      /* random, and the same for a database's whole life */
    uint64_t serial;      /* rises with every write */
    uint64_t writer;      /* random, and the same for one daemon's writes */
    uint64_t transaction; /* LMDB's number for the commit that stored this */
    uint64_t count;       /* of records */
    uint64_t sum;         /* of their checksums, modulo 2^64 */
    uint64_t kind;        /* the number of its store_kind */
};

/* SipHash-2-4, with the 16 characters of the id as its key. */
uint64_t summary_checksum(const char *id, const void *packed, size_t size);

bool summary_equal(const struct summary *a, const struct summary *b);

/* The fields in order and then their checksum, each as 8 bytes, little-endian. */
void summary_pack(const struct summary *summary, uint8_t packed[SUMMARY_BYTES]);

/* False if it is damaged. */
bool summary_unpack(const void *packed, size_t size, struct summary *summary);
