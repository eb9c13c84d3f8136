#include "kernels/contract/guard_op.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <strings.h>

#include "base/text.h"

#define FIRST_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"

struct named_op {
    char name[GUARD_NAME_BYTES]; /* first, so that the tree can compare it with a string */
    struct op op;
};

struct user_quota {
    uid_t user; /* first, likewise */
    size_t names;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *ops, *quotas; /* tsearch trees */

static const char *const DTYPE_WORDS[] = {"f32",  "f16",  "bf16",  "f64",
                                          "e4m3", "e5m2", "other", NULL};

static const struct op_attr ATTRS[GUARD_ATTR_COUNT] = {
    [GUARD_M] = {"m", NULL, "tokens"},
    [GUARD_N] = {"n", NULL, "the last size of the first tensor"},
    [GUARD_DTYPE] = {"dtype", NULL, "of the first tensor", DTYPE_WORDS},
    [GUARD_GRAD] = {"grad", NULL, "whether the call needs gradients", op_flag_words},
    [GUARD_ARGS] = {"args", NULL, "a hash of all else that the class holds"},
};

static int token_attr(const int64_t *values)
{
    (void)values;
    return GUARD_M;
}

static int example(const int64_t *values, struct call *call, struct error *err)
{
    (void)values;
    (void)call;
    return error_set(err, ERR_UNSUPPORTED, "only the job that has a guard can make a call of it");
}

const struct op guard_op_any = {
    .name = "a guard",
    .attrs = ATTRS,
    .attr_count = GUARD_ATTR_COUNT,
    .token_attr = token_attr,
    .example = example,
};

bool op_is_guard(const struct op *op)
{
    return op->attrs == ATTRS;
}

int guard_op_check_name(const char *name, struct error *err)
{
    size_t length = strspn(name, FIRST_CHARACTERS "0123456789.-");
    const struct op *native;

    if (!length || name[length] || length >= GUARD_NAME_BYTES || !strchr(FIRST_CHARACTERS, *name))
        return error_set(err, ERR_INVALID,
                         "'%.80s' cannot name a guard: expected up to %d letters, digits, '_', '.' "
                         "and '-', starting with a letter or '_'",
                         name, GUARD_NAME_BYTES - 1);
    if (strcasecmp(name, "reference") == 0 || strcasecmp(name, "auto") == 0)
        return error_set(err, ERR_INVALID, "'%s' cannot name a guard: policies reserve it", name);
    if (!op_find(name, &native, err))
        return error_set(err, ERR_INVALID, "'%s' cannot name a guard: it is one of ovd's own ops",
                         name);
    return 0;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

static int compare_users(const void *a, const void *b)
{
    uid_t first = *(const uid_t *)a, second = *(const uid_t *)b;

    return (first > second) - (first < second);
}

/* Adds a copy of `item` to the tree, and gives the copy. NULL if there is no memory. */
static void *add_copy(void **tree, const void *item, size_t size,
                      int (*compare)(const void *, const void *))
{
    void *copy = malloc(size);

    if (copy && tsearch(memcpy(copy, item, size), tree, compare))
        return copy;
    free(copy);
    return NULL;
}

static int charge(uid_t user, const char *name, struct error *err)
{
    struct user_quota fresh = {user}, **found = tfind(&user, &quotas, compare_users);
    struct user_quota *quota =
        found ? *found : add_copy(&quotas, &fresh, sizeof fresh, compare_users);

    if (!quota)
        return error_set(err, ERR_MEMORY, "no memory for guard '%s'", name);
    if (quota->names == GUARD_MAX_NAMES_PER_USER)
        return error_set(err, ERR_LIMIT,
                         "guard '%s': user %u has named %d guards since the daemon started, which "
                         "is the limit",
                         name, user, GUARD_MAX_NAMES_PER_USER);
    quota->names++;
    return 0;
}

static int add(const char *name, const struct op **op, struct error *err)
{
    struct named_op fresh = {.op = guard_op_any};

    text_copy(fresh.name, sizeof fresh.name, name);

    struct named_op *added = add_copy(&ops, &fresh, sizeof fresh, compare_names);
    if (!added)
        return error_set(err, ERR_MEMORY, "no memory for guard '%s'", name);
    added->op.name = added->name;
    *op = &added->op;
    return 0;
}

/* `user` is NULL if no one is charged for a new name. */
static int find(const char *name, const uid_t *user, const struct op **op, struct error *err)
{
    int rc = 0;

    pthread_mutex_lock(&lock);

    struct named_op **found = tfind(name, &ops, compare_names);
    if (found)
        *op = &(*found)->op;
    else if (guard_op_check_name(name, err) || (user && charge(*user, name, err)) ||
             add(name, op, err))
        rc = err->code;
    pthread_mutex_unlock(&lock);
    return rc;
}

int guard_op_find(const char *name, const struct op **op, struct error *err)
{
    return find(name, NULL, op, err);
}

int guard_op_find_for_user(const char *name, uid_t user, const struct op **op, struct error *err)
{
    return find(name, &user, op, err);
}

int guard_op_find_or_native(const char *name, const struct op **op, struct error *err)
{
    struct error invalid;

    return op_find(name, op, err) && guard_op_find(name, op, &invalid) ? ERR_NOT_FOUND : 0;
}
