/* grouped_gemm.hopper through a lease, where libovd itself encodes the tensor maps. */
#include <stdio.h>
#include <stdlib.h>

#include "ovd_override.h"
#include "tests/client/operator.h"
#include "tests/client/place.h"
#include "tests/extra_cuda.h"

#define assert_cuda(call) assert_int_equal((call), CUDA_SUCCESS)

#define HOPPER "grouped_gemm.hopper"
#define BF16_NAN 0xFFFF

/* No size is a whole number of tiles, so boxes hang over each tensor's end. */
enum { GROUPS = 3, TOKENS = 250, DEPTH = 72, COLUMNS = 136 };

/* Form m makes y from x and w. Form k makes w from the transpose of x, and y. */
enum form { FORM_M, FORM_K, FORMS };
enum { X, W, Y, OFFS, TENSORS };
enum edge { FIRST_BYTE, LAST_BYTE };

/* The tensors, in bf16. The inputs are -1, 0 or 1, so that results are exact. */
struct layer {
    uint16_t x[TOKENS][DEPTH], w[GROUPS][DEPTH][COLUMNS], y[TOKENS][COLUMNS];
    int32_t offs[GROUPS];
};

static const struct {
    size_t offset, bytes;
} PARTS[TENSORS] = {
    {offsetof(struct layer, x), sizeof(uint16_t[TOKENS][DEPTH])},
    {offsetof(struct layer, w), sizeof(uint16_t[GROUPS][DEPTH][COLUMNS])},
    {offsetof(struct layer, y), sizeof(uint16_t[TOKENS][COLUMNS])},
    {offsetof(struct layer, offs), sizeof(int32_t[GROUPS])},
};

static const int32_t OFFSETS[][GROUPS] = {{1, 247, TOKENS}, {0, 131, 131}, {70, 135, 201}};

/* One mapping for each tensor, with nothing mapped on either side of it. */
static CUdeviceptr mappings[TENSORS];
static size_t island_bytes;
static void *stream;

static struct layer expected, got;
static void *addresses[TENSORS];

static void map_islands(void)
{
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr sea;

    assert_cuda(
        cuda.cuMemGetAllocationGranularity(&island_bytes, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    assert_true(island_bytes >= sizeof(struct layer));
    assert_cuda(cuda.cuMemAddressReserve(&sea, (2 * TENSORS + 1) * island_bytes, 0, 0, 0));
    for (size_t i = 0; i < TENSORS; i++) {
        CUmemGenericAllocationHandle handle;

        mappings[i] = sea + (2 * i + 1) * island_bytes;
        assert_cuda(cuda.cuMemCreate(&handle, island_bytes, &kind, 0));
        assert_cuda(cuda.cuMemMap(mappings[i], island_bytes, 0, handle, 0));
        assert_cuda(cuda.cuMemSetAccess(mappings[i], island_bytes, &access, 1));
        assert_cuda(cuda.cuMemRelease(handle));
    }
}

static void move_to(enum edge edge)
{
    for (int i = 0; i < TENSORS; i++)
        addresses[i] =
            cuda_pointer(mappings[i] + (edge == LAST_BYTE ? island_bytes - PARTS[i].bytes : 0));
}

static uint16_t to_bf16(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static float from_bf16(uint16_t half)
{
    uint32_t bits = (uint32_t)half << 16;
    float value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint16_t *elements(struct layer *layer, int tensor)
{
    return (uint16_t *)((char *)layer + PARTS[tensor].offset);
}

static int output_of(enum form form)
{
    return form == FORM_M ? Y : W;
}

/* New inputs, and an output that is surely wrong. */
static void fill(enum form form, const int32_t offs[GROUPS])
{
    static unsigned seed;

    for (int tensor = X; tensor <= Y; tensor++) {
        for (size_t i = 0; i < PARTS[tensor].bytes / sizeof(uint16_t); i++)
            elements(&expected, tensor)[i] =
                tensor == output_of(form) ? BF16_NAN : to_bf16((float)(rand_r(&seed) % 3 - 1));
    }
    memcpy(expected.offs, offs, sizeof expected.offs);
    for (int i = 0; i < TENSORS; i++)
        assert_true(place_put(addresses[i], elements(&expected, i), PARTS[i].bytes, stream));
}

static void compute_y(struct layer *layer, int group, int first, int end)
{
    for (int token = first; token < end; token++) {
        for (int column = 0; column < COLUMNS; column++) {
            float sum = 0;

            for (int i = 0; i < DEPTH; i++)
                sum += from_bf16(layer->x[token][i]) * from_bf16(layer->w[group][i][column]);
            layer->y[token][column] = to_bf16(sum);
        }
    }
}

static void compute_w(struct layer *layer, int group, int first, int end)
{
    for (int row = 0; row < DEPTH; row++) {
        for (int column = 0; column < COLUMNS; column++) {
            float sum = 0;

            for (int i = first; i < end; i++)
                sum += from_bf16(layer->x[i][row]) * from_bf16(layer->y[i][column]);
            layer->w[group][row][column] = to_bf16(sum);
        }
    }
}

/* Compares values and not bits, since a sum of zero may have either sign. */
static void assert_right(enum form form)
{
    int out = output_of(form);

    memset(elements(&expected, out), 0, PARTS[out].bytes);
    for (int group = 0; group < GROUPS; group++)
        (form == FORM_M ? compute_y : compute_w)(
            &expected, group, group ? expected.offs[group - 1] : 0, expected.offs[group]);
    assert_true(place_get(elements(&got, out), addresses[out], PARTS[out].bytes, stream));
    for (size_t i = 0; i < PARTS[out].bytes / sizeof(uint16_t); i++) {
        float is = from_bf16(elements(&got, out)[i]), want = from_bf16(elements(&expected, out)[i]);

        if (is != want)
            fail_msg("element %zu in form %c is %g: expected %g", i, "mk"[form], is, want);
    }
}

/* It makes no assertion, since one that failed in a capture would go on into the next test. */
static int dispatch(ovd_client *client, enum form form, uint64_t flags,
                    struct ovd_call_result *result)
{
    static const int64_t X_SIZES[] = {TOKENS, DEPTH}, Y_SIZES[] = {TOKENS, COLUMNS};
    static const int64_t W_SIZES[] = {GROUPS, DEPTH, COLUMNS};
    static const int64_t TURNED_SIZES[] = {DEPTH, TOKENS}, TURNED_STRIDES[] = {1, DEPTH};
    bool forward = form == FORM_M;
    const struct ovd_view views[TENSORS] = {
        {"a", addresses[X], OVD_BF16, 2, forward ? X_SIZES : TURNED_SIZES,
         forward ? NULL : TURNED_STRIDES},
        {forward ? "b" : "out", addresses[W], OVD_BF16, 3, W_SIZES},
        {forward ? "out" : "b", addresses[Y], OVD_BF16, 2, Y_SIZES},
        {"offs", addresses[OFFS], OVD_I32, 1, W_SIZES},
    };
    struct ovd_call call = {sizeof call,        "grouped_gemm",   views,         TENSORS,
                            .gpu = place_gpu(), .stream = stream, .flags = flags};

    *result = (struct ovd_call_result){.size = sizeof *result};
    return ovd_dispatch(client, &call, PATIENT_MS, result);
}

static void assert_leased(const struct ovd_call_result *result)
{
    if (result->route != OVD_LEASED)
        fail_msg("took route %d, for %s: %s", (int)result->route, result->reason, result->detail);
    assert_string_equal(result->served_by, HOPPER);
}

static void assert_serves(ovd_client *client, enum form form, const int32_t offs[GROUPS])
{
    struct ovd_call_result result;

    fill(form, offs);
    assert_ok(dispatch(client, form, OVD_CALL_WAIT, &result));
    assert_leased(&result);
    assert_right(form);
}

static CUgraphExec capture(ovd_client *client, enum form form)
{
    struct ovd_call_result result;
    CUgraphExec replay;
    CUgraph graph;

    assert_cuda(EXTRA_CUDA(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    int rc = dispatch(client, form, 0, &result);
    assert_cuda(EXTRA_CUDA(cuStreamEndCapture)(stream, &graph));
    assert_ok(rc);
    assert_leased(&result);
    assert_cuda(EXTRA_CUDA(cuGraphInstantiateWithFlags)(&replay, graph, 0));
    assert_cuda(EXTRA_CUDA(cuGraphDestroy)(graph));
    return replay;
}

/* The tensors also move under one lease, which shows that tensor maps are encoded for each call. */
static void test_tensors_at_the_edges_of_their_mappings(void **state)
{
    struct fixture *fixture = *state;

    for (enum form form = FORM_M; form < FORMS; form++) {
        for (enum edge edge = FIRST_BYTE; edge <= LAST_BYTE; edge++) {
            move_to(edge);
            for (size_t i = 0; i < sizeof OFFSETS / sizeof *OFFSETS; i++)
                assert_serves(fixture->client, form, OFFSETS[i]);
        }
    }
}

static void test_a_graph_follows_new_offsets_and_keeps_its_addresses(void **state)
{
    struct fixture *fixture = *state;

    for (enum form form = FORM_M; form < FORMS; form++) {
        move_to(FIRST_BYTE);
        assert_serves(fixture->client, form, OFFSETS[2]);
        CUgraphExec replay = capture(fixture->client, form);

        move_to(LAST_BYTE);
        assert_serves(fixture->client, form, OFFSETS[2]);
        move_to(FIRST_BYTE);
        for (size_t i = 0; i < sizeof OFFSETS / sizeof *OFFSETS; i++) {
            fill(form, OFFSETS[i]);
            assert_cuda(EXTRA_CUDA(cuGraphLaunch)(replay, stream));
            assert_right(form);
        }
        assert_cuda(EXTRA_CUDA(cuGraphExecDestroy)(replay));
    }
}

/* The tests share a daemon, so that each variant is compiled once. */
static int set_up(void **state)
{
    int rc = fixture_setup(state);

    operator_set_policy(*state, "use: [" HOPPER "], run: leased");
    stream = place_new_stream();
    map_islands();
    return rc;
}

static bool is_sm_90(void)
{
    struct ovd_target target;
    struct error err;
    CUdevice device;

    if (!cuda.cuCtxGetDevice(&device) && !cuda_device_target(device, &target, &err) &&
        target.sm == 90)
        return true;
    puts("skipped: the GPU is not sm_90");
    return false;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tensors_at_the_edges_of_their_mappings),
        cmocka_unit_test(test_a_graph_follows_new_offsets_and_keeps_its_addresses),
    };

    setenv("OVD_TEST_BACKEND", "cuda", 1);
    return place_open() && is_sm_90() ? cmocka_run_group_tests(tests, set_up, place_teardown)
                                      : PLACE_EXIT_SKIPPED;
}
