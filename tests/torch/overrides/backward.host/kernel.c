#include <ovd_half.h>

/* Where each is among the arguments. A tensor is an address and a dtype, which is 0 if absent. */
enum { DY = 0, X = 2, DRESIDUAL = 4, RSTD = 6, W = 8, DX = 10, DWEIGHT = 12, DBIAS = 14 };
enum { STRIDES = 16, ROWS = 25, COLUMNS, WEIGHT_OFFSET };

ovd_host_kernel backward;

static double load(const union ovd_arg *args, int tensor, int64_t index)
{
    int dtype = (int)args[tensor + 1].integer;

    return dtype ? ovd_load(dtype, args[tensor].pointer, index) : 0;
}

static void store(const union ovd_arg *args, int tensor, int64_t index, double value)
{
    int dtype = (int)args[tensor + 1].integer;

    if (dtype)
        ovd_store(dtype, args[tensor].pointer, index, (float)value);
}

static double element(const union ovd_arg *args, int tensor, int64_t row, int64_t column)
{
    const union ovd_arg *rows = &args[STRIDES + tensor / 2 * 3];
    int64_t inner = rows[0].integer;

    return load(args, tensor,
                row / inner * rows[1].integer + row % inner * rows[2].integer + column);
}

static double u(const union ovd_arg *args, int64_t row, int64_t column)
{
    return element(args, X, row, column) * load(args, RSTD, row);
}

static double g(const union ovd_arg *args, int64_t row, int64_t column)
{
    double weight = load(args, W, column) + args[WEIGHT_OFFSET].scalar;

    return element(args, DY, row, column) * (args[W + 1].integer ? weight : 1);
}

void backward(const union ovd_arg *args)
{
    int64_t rows = args[ROWS].integer, n = args[COLUMNS].integer;

    for (int64_t row = 0; row < rows; row++) {
        double mean = 0;

        for (int64_t i = 0; i < n; i++)
            mean += g(args, row, i) * u(args, row, i) / (double)n;
        for (int64_t i = 0; i < n; i++)
            store(args, DX, row * n + i,
                  load(args, RSTD, row) * (g(args, row, i) - u(args, row, i) * mean) +
                      element(args, DRESIDUAL, row, i));
    }
    for (int64_t i = 0; i < n; i++) {
        double dweight = 0, dbias = 0;

        for (int64_t row = 0; row < rows; row++) {
            dweight += element(args, DY, row, i) * u(args, row, i);
            dbias += element(args, DY, row, i);
        }
        store(args, DWEIGHT, i, dweight);
        store(args, DBIAS, i, dbias);
    }
}
