/* The checksums of format 2: one for each record, and the packed form of a database's summary. */
#pragma once

#include "daemon/store/database.h"

#define SUMMARY_BYTES 64

/* A record's checksum: SipHash-2-4, with the 16 characters of the id as its key. */
uint64_t summary_checksum(const char *id, const void *packed, size_t size);

/* Writes the fields in order and then their checksum, each as 8 bytes, little-endian. */
void summary_pack(const struct summary *summary, uint8_t packed[SUMMARY_BYTES]);

/* Returns false if the size or the checksum is wrong. */
bool summary_unpack(const void *packed, size_t size, struct summary *summary);

/* Reads the summary in a folder's witness file. Returns false if that is missing or damaged. */
bool summary_read_witness(int folder, struct summary *witness);
