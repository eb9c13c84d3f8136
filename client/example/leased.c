/* Normalises rows in its own memory.  cc leased.c $(pkg-config --cflags --libs ovd) */
#include <ovd.h>
#include <stdio.h>

enum { ROWS = 64, COLUMNS = 1024, TIMEOUT_MS = 30000 };

static float x[ROWS][COLUMNS], y[ROWS][COLUMNS];

static int normalise(ovd_client *client)
{
    const int64_t sizes[] = {ROWS, COLUMNS};
    const struct ovd_view tensors[] = {
        {"x", x, OVD_F32, 2, sizes, NULL},
        {"y", y, OVD_F32, 2, sizes, NULL},
    };
    const struct ovd_call call = {
        .size = sizeof call,
        .op = "rms_norm",
        .tensors = tensors,
        .tensor_count = 2,
        .gpu = OVD_HOST,                /* or a GPU's number, with .stream */
        .flags = OVD_CALL_OR_REFERENCE, /* without it, run your own kernel on OVD_DECLINED */
    };
    struct ovd_call_result result = {.size = sizeof result};
    int rc = ovd_dispatch(client, &call, TIMEOUT_MS, &result);

    if (!rc)
        printf("%.3f from %s%s%s\n", y[0][0], result.served_by, *result.reason ? ": " : "",
               result.reason);
    return rc;
}

int main(void)
{
    ovd_client *client;
    int rc = ovd_open(NULL, &client);

    x[0][0] = 5;
    if (!rc)
        rc = normalise(client);
    /*
     * The first call made the daemon compile an override and try it. Wait for that, and call again.
     */
    if (!rc && ovd_await_verdicts(client, TIMEOUT_MS) == 0)
        rc = normalise(client);
    if (rc)
        fprintf(stderr, "%s: %s\n", ovd_strerror(rc), ovd_last_error());
    ovd_close(client);
    return rc ? 1 : 0;
}
