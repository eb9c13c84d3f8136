/* The hash table that keeps its items in order of use. */
#include "base/array.h"
#include "base/lru_table.h"
#include "unit.h"

struct letter {
    char name;
    struct lru_item item;
};

static struct lru_table table;
static struct letter letters[4];

/* `a` and `b` share a hash, `c` shares only their bucket, and `d` is in the last bucket. */
static const uint64_t HASHES[] = {7, 7, 8, UINT64_MAX};

static struct lru_item *item_of(char name)
{
    return &letters[name - 'a'].item;
}

static bool has_name(const struct lru_item *item, const void *name)
{
    return CONTAINER_OF(item, struct letter, item)->name == *(const char *)name;
}

static struct lru_item *find(char name)
{
    return lru_table_find(&table, HASHES[name - 'a'], has_name, &name);
}

static void assert_newest_first(const char *expected)
{
    char names[ARRAY_COUNT(letters) + 1] = "";
    size_t count = 0;

    for (struct lru_item *item = lru_table_newest(&table); item; item = lru_table_older(item))
        names[count++] = CONTAINER_OF(item, struct letter, item)->name;
    assert_string_equal(names, expected);
    assert_int_equal(table.count, count);
    assert_ptr_equal(lru_table_oldest(&table), count ? item_of(names[count - 1]) : NULL);
    for (size_t i = 0; i < count; i++)
        assert_ptr_equal(lru_table_newer(item_of(names[i])), i ? item_of(names[i - 1]) : NULL);
}

static int fill(void **state)
{
    (void)state;
    memset(&table, 0, sizeof table);
    lru_table_init(&table);
    for (size_t i = 0; i < ARRAY_COUNT(letters); i++) {
        letters[i].name = (char)('a' + i);
        lru_table_add_newest(&table, &letters[i].item, HASHES[i]);
    }
    return 0;
}

static void finding_tells_collisions_apart_and_keeps_the_order(void **state)
{
    (void)state;
    for (const char *name = "abcd"; *name; name++)
        assert_ptr_equal(find(*name), item_of(*name));
    assert_null(lru_table_find(&table, 9, has_name, "a"));
    assert_newest_first("dcba");
}

static void touching_makes_an_item_the_newest(void **state)
{
    (void)state;
    lru_table_touch(&table, item_of('a'));
    lru_table_touch(&table, item_of('a'));
    lru_table_touch(&table, item_of('c'));
    assert_newest_first("cadb");
}

static void a_removed_item_is_gone_until_it_is_added_again(void **state)
{
    (void)state;
    lru_table_remove(&table, item_of('b'));
    assert_null(find('b'));
    assert_ptr_equal(find('a'), item_of('a'));
    lru_table_add_oldest(&table, item_of('b'), HASHES[1]);
    assert_newest_first("dcab");
    while (table.count)
        lru_table_remove(&table, lru_table_oldest(&table));
    assert_newest_first("");
}

static void a_pinned_item_is_found_but_never_the_oldest(void **state)
{
    (void)state;
    lru_table_pin(&table, item_of('a'));
    lru_table_pin(&table, item_of('a'));
    lru_table_unpin(&table, item_of('a'));
    assert_ptr_equal(find('a'), item_of('a'));
    assert_newest_first("dcb");
    lru_table_unpin(&table, item_of('a'));
    assert_newest_first("adcb");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(finding_tells_collisions_apart_and_keeps_the_order, fill),
        cmocka_unit_test_setup(touching_makes_an_item_the_newest, fill),
        cmocka_unit_test_setup(a_removed_item_is_gone_until_it_is_added_again, fill),
        cmocka_unit_test_setup(a_pinned_item_is_found_but_never_the_oldest, fill),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
