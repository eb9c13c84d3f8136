/* Normalises two rows through the daemon.  cc rms_norm.c $(pkg-config --cflags --libs ovd) */
#include <ovd.h>
#include <stdio.h>

enum { ROWS = 2, COLUMNS = 4, TIMEOUT_MS = 30000 };

struct tensors {
    float x[ROWS][COLUMNS];
    float y[ROWS][COLUMNS];
};

static int normalise(ovd_client *client)
{
    ovd_buffer *buffer;
    void *memory;
    int rc = ovd_buffer_create_host(client, sizeof(struct tensors), TIMEOUT_MS, &buffer);

    if (!rc)
        rc = ovd_buffer_map(buffer, &memory);
    if (rc)
        return rc;
    struct tensors *data = memory;
    *data = (struct tensors){.x = {{3, -3, 3, -3}, {0, 0, 0, 8}}};

    const int64_t sizes[] = {ROWS, COLUMNS};
    const struct ovd_tensor tensors[] = {
        {"x", buffer, offsetof(struct tensors, x), OVD_F32, 2, sizes, NULL},
        {"y", buffer, offsetof(struct tensors, y), OVD_F32, 2, sizes, NULL},
    };
    const struct ovd_request request = {
        .size = sizeof request,
        .op = "rms_norm",
        .tensors = tensors,
        .tensor_count = 2,
        .scalars = &(struct ovd_scalar){"eps", 1e-5},
        .scalar_count = 1,
        .flags = OVD_RUN_WAIT,
    };
    struct ovd_result result = {.size = sizeof result};

    rc = ovd_run(client, &request, TIMEOUT_MS, &result);
    if (rc)
        return rc;
    printf("served by %s on %s\n", result.served_by, result.device);
    if (*result.reason)
        printf("because of %s: %s\n", result.reason, result.detail);
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++)
            printf("%.3f%c", data->y[row][column], column + 1 < COLUMNS ? ' ' : '\n');
    return 0;
}

int main(void)
{
    ovd_client *client;
    int rc = ovd_connect(NULL, TIMEOUT_MS, &client);

    if (!rc)
        rc = normalise(client);
    if (rc)
        fprintf(stderr, "%s: %s\n", ovd_strerror(rc), ovd_last_error());
    ovd_close(client); /* and with it the buffer */
    return rc ? 1 : 0;
}
