#include "daemon/roles/store/summary.h"

#include <endian.h>
#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#define FIELDS 7
#define CHECKSUM_KEY "ovd summary, v 2"

uint64_t summary_checksum(const char *id, const void *packed, size_t size)
{
    uint64_t checksum;

    crypto_shorthash_siphash24((unsigned char *)&checksum, packed, size, (const unsigned char *)id);
    return le64toh(checksum);
}

void summary_pack(const struct summary *summary, uint8_t packed[SUMMARY_BYTES])
{
    uint64_t words[FIELDS + 1] = {htole64(summary->origin), htole64(summary->serial),
                                  htole64(summary->writer), htole64(summary->transaction),
                                  htole64(summary->count),  htole64(summary->sum),
                                  htole64(summary->kind)};

    words[FIELDS] = htole64(summary_checksum(CHECKSUM_KEY, words, FIELDS * sizeof *words));
    memcpy(packed, words, SUMMARY_BYTES);
}

bool summary_unpack(const void *packed, size_t size, struct summary *summary)
{
    uint64_t words[FIELDS + 1];

    if (size != SUMMARY_BYTES)
        return false;
    memcpy(words, packed, SUMMARY_BYTES);
    if (le64toh(words[FIELDS]) != summary_checksum(CHECKSUM_KEY, words, FIELDS * sizeof *words))
        return false;
    *summary =
        (struct summary){le64toh(words[0]), le64toh(words[1]), le64toh(words[2]), le64toh(words[3]),
                         le64toh(words[4]), le64toh(words[5]), le64toh(words[6])};
    return true;
}

bool summary_read_witness(int folder, struct summary *witness)
{
    uint8_t packed[SUMMARY_BYTES + 1];
    int fd = openat(folder, DATABASE_WITNESS_FILE, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

    if (fd < 0)
        return false;

    ssize_t size = read(fd, packed, sizeof packed);
    close(fd);
    return summary_unpack(packed, (size_t)size, witness);
}
