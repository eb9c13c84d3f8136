/* Random policies, written out as YAML and parsed, against a model that reads them naively. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "dice.h"
#include "fixture.h"

#define POLICIES 2000
#define CALLS_EACH 100
#define MAX_RULES 6
#define MAX_CONDITIONS 4
#define MAX_ITEMS 3
#define MAX_NUMBER 12
#define ABSENT (-1)
#define DEFAULT_TIMEOUT_MS 1000

/* A word, or else the numbers that meet each bound that is not ABSENT. */
struct item {
    const char *word;
    int64_t min, max, multiple_of;
};

struct condition {
    const char *key;
    struct item items[MAX_ITEMS];
    int item_count;
};

struct rule {
    struct condition conditions[MAX_CONDITIONS];
    int condition_count;
    bool sets_timeout;
};

struct probe {
    struct shape shape;
    enum backend backend;
    const char *arch;
};

static const char *const BACKENDS[] = {"host", "cuda", NULL};
static const char *const ARCHS[] = {"x86_64", "aarch64", "sm_80", "sm_90", NULL};

static int count_words(const char *const *words)
{
    int count = 0;

    while (words[count])
        count++;
    return count;
}

static const struct op *some_op(struct dice *dice)
{
    int count = 1;

    while (op_table[count])
        count++;
    return op_table[dice_roll(dice, count)];
}

/* Numbers crowd at both ends of their range, so that calls often land on a bound. */
static int64_t some_number(struct dice *dice, const struct op_attr *attr)
{
    if (attr->alignment)
        return 1 << dice_roll(dice, 5);
    return dice_one_in(dice, 10) ? INT64_MAX - dice_roll(dice, 3) : dice_roll(dice, MAX_NUMBER);
}

/* ---- Making a policy ---- */

/* A range is built around a value that it takes, as the parser refuses one that takes none. */
static struct item some_item(struct dice *dice, const struct op_attr *attr)
{
    if (attr->words)
        return (struct item){attr->words[dice_roll(dice, count_words(attr->words))]};

    int64_t value = some_number(dice, attr), step = 1 + dice_roll(dice, 4);
    int64_t below = dice_roll(dice, 5), above = dice_roll(dice, 5);
    struct item item = {NULL, value, value, ABSENT};

    if (dice_one_in(dice, 3))
        return item;
    item.min = dice_one_in(dice, 3) || below > value ? ABSENT : value - below;
    item.max = dice_one_in(dice, 3) || above > INT64_MAX - value ? ABSENT : value + above;
    if (value % step == 0)
        item.multiple_of = step;
    else if (item.min == ABSENT && item.max == ABSENT)
        item.min = value;
    return item;
}

static void add_condition(struct dice *dice, struct rule *rule, const struct op_attr *attr)
{
    for (int i = 0; i < rule->condition_count; i++) {
        if (strcmp(rule->conditions[i].key, attr->name) == 0)
            return;
    }

    struct condition *condition = &rule->conditions[rule->condition_count++];
    condition->key = attr->name;
    condition->item_count = 1 + dice_roll(dice, MAX_ITEMS);
    for (int i = 0; i < condition->item_count; i++)
        condition->items[i] = some_item(dice, attr);
}

/* Its attributes are those of one op, which it need not name: others may then match too. */
static struct rule some_rule(struct dice *dice)
{
    const struct op *op = some_op(dice);
    struct rule rule = {.sets_timeout = dice_one_in(dice, 2)};

    if (dice_one_in(dice, 2))
        add_condition(dice, &rule,
                      &(struct op_attr){"op", .words = (const char *[]){op->name, NULL}});
    if (dice_one_in(dice, 4))
        add_condition(dice, &rule, &(struct op_attr){"backend", .words = BACKENDS});
    else if (dice_one_in(dice, 4))
        add_condition(dice, &rule, &(struct op_attr){"arch", .words = ARCHS});
    for (int count = dice_roll(dice, MAX_CONDITIONS - 1); count > 0; count--) {
        /* The first few are the sizes, which the ops have in common. */
        int choices = dice_one_in(dice, 2) ? op->attr_count : 3;
        add_condition(dice, &rule, &op->attrs[dice_roll(dice, choices)]);
    }
    rule.sets_timeout |= rule.condition_count == 0;
    return rule;
}

static void write_item(FILE *out, const struct item *item)
{
    const char *const names[] = {"min", "max", "multiple_of"};
    const int64_t bounds[] = {item->min, item->max, item->multiple_of};

    if (item->word) {
        fputs(item->word, out);
    } else if (item->min != ABSENT && item->min == item->max && item->multiple_of == ABSENT) {
        fprintf(out, "%" PRId64, item->min);
    } else {
        fputc('{', out);
        for (size_t i = 0; i < ARRAY_COUNT(bounds); i++) {
            if (bounds[i] != ABSENT)
                fprintf(out, "%s: %" PRId64 ", ", names[i], bounds[i]);
        }
        fputc('}', out);
    }
}

static void write_condition(FILE *out, const struct condition *condition)
{
    fprintf(out, "      %s: %s", condition->key, condition->item_count > 1 ? "[" : "");
    for (int i = 0; i < condition->item_count; i++) {
        fputs(i ? ", " : "", out);
        write_item(out, &condition->items[i]);
    }
    fputs(condition->item_count > 1 ? "]\n" : "\n", out);
}

/* Rule i is named "i", and its timeout is i + 1 ms. The caller frees the text. */
static char *write_policy(const struct rule *rules, int count)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);

    fputs("version: 1\nrules:\n", out);
    for (int i = 0; i < count; i++) {
        fprintf(out, "  - name: '%d'\n", i);
        if (rules[i].sets_timeout)
            fprintf(out, "    launch_timeout: %dms\n", i + 1);
        if (rules[i].condition_count)
            fputs("    match:\n", out);
        for (int j = 0; j < rules[i].condition_count; j++)
            write_condition(out, &rules[i].conditions[j]);
    }
    fprintf(out, "defaults: {launch_timeout: %dms}\n", DEFAULT_TIMEOUT_MS);
    fclose(out);
    return text;
}

/* ---- The model ---- */

static bool item_takes(const struct item *item, const char *word, int64_t number)
{
    if (item->word || word)
        return item->word && word && strcmp(item->word, word) == 0;
    return (item->min == ABSENT || number >= item->min) &&
           (item->max == ABSENT || number <= item->max) &&
           (item->multiple_of == ABSENT || number % item->multiple_of == 0);
}

static bool condition_holds(const struct condition *condition, const struct probe *probe)
{
    const struct op *op = probe->shape.op;
    int index = op_attr_index(op, condition->key);
    int64_t number = index < 0 ? 0 : probe->shape.values[index];
    const char *word = NULL;
    bool holds = false;

    if (strcmp(condition->key, "op") == 0)
        word = op->name;
    else if (strcmp(condition->key, "backend") == 0)
        word = backend_name(probe->backend);
    else if (strcmp(condition->key, "arch") == 0)
        word = probe->arch;
    else if (index < 0)
        return false;
    else if (op->attrs[index].words)
        word = op->attrs[index].words[number];
    for (int i = 0; i < condition->item_count; i++)
        holds |= item_takes(&condition->items[i], word, number);
    return holds;
}

/* The first from `start` on whose conditions all hold, or `count`. */
static int first_match(const struct rule *rules, int start, int count, const struct probe *probe)
{
    for (int i = start; i < count; i++) {
        bool holds = true;
        for (int j = 0; j < rules[i].condition_count; j++)
            holds &= condition_holds(&rules[i].conditions[j], probe);
        if (holds)
            return i;
    }
    return count;
}

/* ---- The two together ---- */

static struct probe some_probe(struct dice *dice)
{
    int arch = dice_roll(dice, count_words(ARCHS));
    struct probe probe = {{some_op(dice)}, arch < 2 ? BACKEND_HOST : BACKEND_CUDA, ARCHS[arch]};

    for (int i = 0; i < probe.shape.op->attr_count; i++) {
        const struct op_attr *attr = &probe.shape.op->attrs[i];
        probe.shape.values[i] =
            attr->words ? dice_roll(dice, count_words(attr->words)) : some_number(dice, attr);
    }
    return probe;
}

static void check_match(const char *text, const struct policy *policy, const struct probe *probe,
                        const struct rule *rule, int index)
{
    struct policy_match match =
        policy_match(policy, &probe->shape, &(struct origin){probe->backend, probe->arch});
    int got = match.rule ? atoi(match.rule) : ABSENT;
    char shape[SHAPE_TEXT_BYTES];

    if (got != (rule ? index : ABSENT))
        fail_msg("%s %s on %s got rule %d, not %d, of\n%s", probe->shape.op->name,
                 shape_format(&probe->shape, shape), probe->arch, got, rule ? index : ABSENT, text);
    assert_int_equal(match.settings->launch_timeout_ms,
                     rule && rule->sets_timeout ? index + 1 : DEFAULT_TIMEOUT_MS);
}

static void test_the_first_rule_that_holds_decides(void **state)
{
    struct dice dice = {1};
    int unmatched = 0, contested = 0;

    (void)state;
    for (int i = 0; i < POLICIES; i++) {
        struct rule rules[MAX_RULES];
        int count = 1 + dice_roll(&dice, MAX_RULES);

        for (int j = 0; j < count; j++)
            rules[j] = some_rule(&dice);
        char *text = write_policy(rules, count);
        const struct policy *policy = fixture_parse(text);
        for (int j = 0; j < CALLS_EACH; j++) {
            struct probe probe = some_probe(&dice);
            int first = first_match(rules, 0, count, &probe);

            check_match(text, policy, &probe, first < count ? &rules[first] : NULL, first);
            unmatched += first == count;
            contested += first_match(rules, first + 1, count, &probe) < count;
        }
        free(text);
    }
    /* The order of rules is tested only where several hold, and the defaults where none does. */
    assert_true(contested > POLICIES * CALLS_EACH / 10);
    assert_true(unmatched > POLICIES * CALLS_EACH / 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {fixture_test(test_the_first_rule_that_holds_decides)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
