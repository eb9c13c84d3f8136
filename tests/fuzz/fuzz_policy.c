/* The policy loader, with the shipped overrides installed. An input is a policy file. */
#include <stdio.h>

#include "base/array.h"
#include "base/file.h"
#include "daemon/policy/policy.h"
#include "tests/fuzz/fuzz.h"

#define PATH "policy.yaml"
#define MAX_SHAPES 64

static struct registry registry;
static struct shape shapes[MAX_SHAPES];
static size_t shape_count;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    char *shipped = file_beside_program("../share/ovd/overrides");
    struct error err;
    struct call call;
    int rc = registry_add(&registry, shipped, true, &err);

    (void)argc;
    (void)argv;
    assert(!rc && registry.count);
    free(shipped);
    for (const struct op *const *op = op_table; *op; op++) {
        const char *const *keys = (*op)->sample_shapes[BACKEND_HOST];
        for (; *keys && shape_count < MAX_SHAPES; keys++) {
            rc = shape_example_text(*op, *keys, &call, &err);
            assert(!rc);
            shapes[shape_count++] = shape_of(&call);
        }
    }
    return 0;
}

static void check_match(const struct policy *policy, const struct shape *shape,
                        enum backend backend, const char *arch)
{
    struct policy_match match = policy_match(policy, shape, &(struct origin){backend, arch});
    const struct policy_settings *settings = match.settings;
    const struct override *candidates[REGISTRY_MAX_OVERRIDES];
    size_t count = policy_candidates(settings, &registry, shape->op, backend, candidates);

    assert(!match.rule ||
           (strlen(match.rule) < POLICY_RULE_NAME_BYTES && fuzz_is_printable(match.rule)));
    assert(settings->compile_timeout_ms && settings->launch_timeout_ms);
    assert(settings->compile_memory_bytes && settings->trial_memory_bytes);
    assert(settings->audit_ppm <= 1000000 && settings->run < RUN_MODE_COUNT);
    for (size_t i = 0; i < count; i++) {
        assert(candidates[i] == registry_find(&registry, candidates[i]->name));
        assert(candidates[i]->op == shape->op && candidates[i]->backend == backend);
        for (size_t j = 0; j < i; j++)
            assert(candidates[j] != candidates[i]);
    }
}

/* The message is safe to print, and points at a line that the file can have. */
static void check_refusal(int rc, const struct error *err, size_t size)
{
    size_t line = 0, column = 0;

    fuzz_check_refusal(rc, err, PATH ":");
    assert(fuzz_is_printable(err->message));
    sscanf(err->message, PATH ":%zu:%zu: ", &line, &column);
    assert(line >= 1 && line <= size + 2 && column >= 1 && column <= size + 1);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct policy *policy = NULL;
    struct error err;
    int rc = policy_parse(PATH, (const char *)data, size, &registry, &policy, &err);

    assert(!rc == (policy != NULL));
    if (rc)
        check_refusal(rc, &err, size);
    for (size_t i = 0; !rc && i < shape_count; i++) {
        check_match(policy, &shapes[i], BACKEND_HOST, "x86_64");
        check_match(policy, &shapes[i], BACKEND_CUDA, "sm_90");
    }
    policy_free(policy);
    return 0;
}
