#define OWN_DOT
#include "gemm.h"

/* Bug: it tests at the end of the loop, so an empty group gets the next one's first token. */
FUNCTION double dot(const struct job *job, struct pair pair, long long from, long long to)
{
    double sum = 0;

    if (from == job->a.columns)
        return 0;
    do
        sum += from_a(job, pair, from) * from_b(job, pair, from);
    while (++from < to);
    return sum;
}
