/* Messages as JSON, and JSON as text. */
#include "unit.h"

#include <locale.h>
#include <math.h>
#include <stdlib.h>

#include "client/ovctl/files/callfile.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "kernels/ops/rms_norm/rms_norm.h"
#include "ovd.pb-c.h"

/* Frees `value`. */
static void assert_json(json_t *value, const char *expected)
{
    char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);

    assert_contains(text, expected);
    free(text);
    json_decref(value);
}

static void a_denial_has_times_nulls_and_a_shape(void **state)
{
    Ovd__Attribute m = OVD__ATTRIBUTE__INIT, dtype = OVD__ATTRIBUTE__INIT;
    Ovd__Denial denial = OVD__DENIAL__INIT;

    (void)state;
    m.name = "m";
    m.value_case = OVD__ATTRIBUTE__VALUE_NUMBER;
    m.number = INT64_C(1) << 40;
    dtype.name = "dtype";
    dtype.value_case = OVD__ATTRIBUTE__VALUE_WORD;
    dtype.word = "bf16";
    denial.shape = (Ovd__Attribute *[]){&m, &dtype};
    denial.n_shape = 2;
    denial.created = 86400 + 3661;
    denial.hits = 3;
    assert_json(to_json_message(&denial.base),
                "\"shape\":{\"m\":1099511627776,\"dtype\":\"bf16\"}");
    assert_json(
        to_json_message(&denial.base),
        "\"evidence\":null,\"created\":\"1970-01-02T01:01:01Z\",\"expires\":null,\"hits\":3");
}

static void a_reply_shows_only_the_body_it_holds(void **state)
{
    Ovd__Counter counter = OVD__COUNTER__INIT;
    Ovd__Status status = OVD__STATUS__INIT;
    Ovd__Reply reply = OVD__REPLY__INIT;

    (void)state;
    counter.name = "requests";
    status.counters = (Ovd__Counter *[]){&counter};
    status.n_counters = 1;
    reply.body_case = OVD__REPLY__BODY_STATUS;
    reply.status = &status;
    assert_json(to_json_message(&reply.base), "{\"id\":0,\"status\":{");
    assert_json(to_json_message(&reply.base),
                "\"policy\":null,\"devices\":[],\"executors\":[],\"counters\":{\"requests\":0}");
}

static void what_json_cannot_hold_is_replaced(void **state)
{
    (void)state;
    assert_json(to_json_text("a\x1b[2J\xff\nb\xc3\xa9"), "\"a?[2J?\\nb\xc3\xa9\"");
    assert_json(to_json_real(INFINITY), "null");
    assert_json(to_json_real(NAN), "null");
}

static void a_shown_call_parses_back(void **state)
{
    Ovd__Tensor x = OVD__TENSOR__INIT, y = OVD__TENSOR__INIT;
    Ovd__Scalar eps = OVD__SCALAR__INIT;
    Ovd__Run run = OVD__RUN__INIT;
    struct error err;
    struct call call;

    (void)state;
    x.dtype = OVD__DTYPE__DTYPE_BF16;
    x.sizes = (int64_t[]){3, 8};
    x.n_sizes = 2;
    x.strides = (int64_t[]){11, 1};
    x.n_strides = 2;
    y = x;
    x.name = "x";
    x.offset = 4;
    y.name = "y";
    eps.name = "eps";
    eps.value = -INFINITY;
    run.op = "rms_norm";
    run.tensors = (Ovd__Tensor *[]){&x, &y};
    run.n_tensors = 2;
    run.scalars = (Ovd__Scalar *[]){&eps};
    run.n_scalars = 1;

    json_t *shown = to_json_message(&run.base);
    assert_int_equal(callfile_parse(shown, &call, &err), 0);
    assert_int_equal(call.problem.operands[RMS_NORM_X].dtype, OVD_BF16);
    assert_int_equal(call.problem.operands[RMS_NORM_X].align, 4);
    assert_int_equal(call.problem.operands[RMS_NORM_Y].layout.stride[0], 11);
    assert_true(call.problem.scalars[RMS_NORM_EPS].value == -INFINITY);
    json_decref(shown);
}

static void a_shown_shape_parses_back(void **state)
{
    char *keys[OP_MAX_ATTRS] = {"m=3", "dtype=float16", "layout=sliced", "align=4"};
    struct error err;
    struct call call;
    size_t count = 0;

    (void)state;
    assert_int_equal(shape_example(&rms_norm_op, keys, 4, &call, &err), 0);
    struct shape shape = shape_of(&call);
    json_t *object = to_json_shape(&shape);
    char *text = print_to_string(object);

    for (char *word = strtok(text, " "); word; word = strtok(NULL, " "))
        keys[count++] = word;
    assert_int_equal(count, shape.op->attr_count);
    assert_int_equal(shape_example(shape.op, keys, count, &call, &err), 0);
    struct shape again = shape_of(&call);
    assert_memory_equal(shape.values, again.values,
                        (size_t)shape.op->attr_count * sizeof *shape.values);
    free(text);
    json_decref(object);
}

static void tables_align_wide_text_and_drop_empty_columns(void **state)
{
    static const struct column COLUMNS[] = {
        {"A", "a"}, {"UNUSED", "u"}, {"B", "b", "-"}, {"C", "c"}, {NULL}};
    json_t *rows =
        json_pack("[{ss si ss} {ss sn}]", "a", "日本", "b", 100, "c", "x\ny", "a", "é", "u");
    FILE *terminal = stdout;
    char *text;
    size_t size;

    (void)state;
    stdout = open_memstream(&text, &size);
    print_table(rows, COLUMNS);
    fclose(stdout);
    stdout = terminal;
    assert_string_equal(text, "A     B    C\n"
                              "日本  100  x?y\n"
                              "é     -\n");
    free(text);
    json_decref(rows);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_denial_has_times_nulls_and_a_shape),
        cmocka_unit_test(a_reply_shows_only_the_body_it_holds),
        cmocka_unit_test(what_json_cannot_hold_is_replaced),
        cmocka_unit_test(a_shown_call_parses_back),
        cmocka_unit_test(a_shown_shape_parses_back),
        cmocka_unit_test(tables_align_wide_text_and_drop_empty_columns),
    };

    setlocale(LC_CTYPE, "C.UTF-8");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
