/* What a daemon has piled up at its worst: rules, and denials that a call must be checked against.
 */
#pragma once

#include "tests/bench/subject.h"

#define HOARD_RULES 10000
#define HOARD_DENIALS 1000000
#define HOARD_OPERATORS 1000 /* of those: patterns on the very override that serves */

/* Rules for rms_norm that no call with rows under 1,000 matches. The caller frees them. */
char *hoard_rules(void);

/* Asks a running subject to deny `override` for shapes that it will not meet. */
void hoard_deny(const struct subject *subject, const char *override);

/* Writes the rest of the denials into the state of a subject that is stopped. */
void hoard_fill(const struct subject *subject, const char *override);

/* Drops the denials from the page cache, as after a boot. Gives the size of their file. */
uint64_t hoard_chill(const struct subject *subject);
