#include "daemon/policy/kdtree.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/alloc.h"

#define LEAF_POINTS 8

struct node {
    struct node *parent, *children[2]; /* a leaf has no children */
    size_t first, count;               /* its part of the tree's `order` */
    bool any_enabled;
    int64_t corner[]; /* the least of each coordinate, among its enabled points */
};

struct kdtree {
    struct kdtree_points points;
    struct node *root;
    size_t *order;
    struct node **leaves; /* each point's leaf, or NULL once the point is enabled */
    unsigned seed;
};

struct best {
    size_t point;
    int64_t value;
};

static int64_t coordinate(const struct kdtree *tree, size_t point, int which)
{
    return tree->points.coordinate(tree->points.context, point, which);
}

/* Moves to the front the points whose coordinate is `last` or less, and counts them. */
static size_t partition(struct kdtree *tree, const struct node *node, int which, int64_t last)
{
    size_t *order = tree->order + node->first, front = 0;

    for (size_t i = 0; i < node->count; i++) {
        size_t point = order[i];
        if (coordinate(tree, point, which) <= last) {
            order[i] = order[front];
            order[front++] = point;
        }
    }
    return front;
}

/*
 * Splits a node near the median of one coordinate. Returns the size of the first part, or 0 if the
 * coordinate does not vary.
 */
static size_t split(struct kdtree *tree, const struct node *node, int which)
{
    int64_t samples[3];

    for (int i = 0; i < 3; i++)
        samples[i] = coordinate(
            tree, tree->order[node->first + (size_t)rand_r(&tree->seed) % node->count], which);

    int64_t median = MAX(MIN(samples[0], samples[1]), MIN(MAX(samples[0], samples[1]), samples[2]));
    size_t front = partition(tree, node, which, median);
    if (front < node->count)
        return front;
    return median == INT64_MIN ? 0 : partition(tree, node, which, median - 1);
}

/* Splits on each coordinate in turn, skipping those that `constant` marks as not varying here. */
/* NOLINTNEXTLINE(misc-no-recursion): splits near the median keep it shallow. */
static struct node *build(struct kdtree *tree, struct node *parent, size_t first, size_t count,
                          int which, const bool *constant)
{
    int coordinates = tree->points.coordinates;
    struct node *node = alloc_zeroed(1, sizeof *node + (size_t)coordinates * sizeof(int64_t));
    bool constant_here[KDTREE_MAX_COORDINATES];
    size_t front = 0;

    *node = (struct node){parent, .first = first, .count = count};
    if (node->count <= LEAF_POINTS) {
        for (size_t i = 0; i < node->count; i++)
            tree->leaves[tree->order[node->first + i]] = node;
        return node;
    }
    memcpy(constant_here, constant, sizeof constant_here);
    for (int tries = 0; !front && tries < 2 * coordinates;
         tries++, which = (which + 1) % coordinates) {
        if (constant_here[which] || (tree->points.splits_last[which] && tries < coordinates))
            continue;
        front = split(tree, node, which);
        constant_here[which] = !front;
    }
    front = front ? front : count / 2;
    node->children[0] = build(tree, node, first, front, which, constant_here);
    node->children[1] = build(tree, node, first + front, count - front, which, constant_here);
    return node;
}

struct kdtree *kdtree_new(const struct kdtree_points *points)
{
    struct kdtree *tree = alloc_zeroed(1, sizeof *tree);

    assert(points->coordinates <= KDTREE_MAX_COORDINATES);
    tree->points = *points;
    tree->order = alloc_zeroed(points->count, sizeof *tree->order);
    tree->leaves = alloc_zeroed(points->count, sizeof(struct node *));
    for (size_t i = 0; i < points->count; i++)
        tree->order[i] = i;
    tree->root = build(tree, NULL, 0, points->count, 0, (bool[KDTREE_MAX_COORDINATES]){0});
    return tree;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as `build`. */
static void free_node(struct node *node)
{
    for (int i = 0; i < 2 && node->children[i]; i++)
        free_node(node->children[i]);
    free(node);
}

void kdtree_free(struct kdtree *tree)
{
    if (!tree)
        return;
    free_node(tree->root);
    free(tree->order);
    free(tree->leaves);
    free(tree);
}

static void read_point(const struct kdtree *tree, size_t point, int64_t *values)
{
    for (int i = 0; i < tree->points.coordinates; i++)
        values[i] = coordinate(tree, point, i);
}

void kdtree_enable(struct kdtree *tree, size_t point)
{
    int64_t values[KDTREE_MAX_COORDINATES];
    bool changed = true;

    read_point(tree, point, values);
    for (struct node *node = tree->leaves[point]; node && changed; node = node->parent) {
        changed = false;
        for (int i = 0; i < tree->points.coordinates; i++) {
            if (!node->any_enabled || values[i] < node->corner[i]) {
                node->corner[i] = values[i];
                changed = true;
            }
        }
        node->any_enabled = true;
    }
    tree->leaves[point] = NULL;
}

static bool may_improve(const struct kdtree_query *query, const int64_t *corner,
                        const struct best *best)
{
    return (best->point == KDTREE_NONE || corner[query->objective] < best->value) &&
           query->may_contain(query->context, corner);
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as `build`. */
static void search(const struct kdtree *tree, const struct node *node,
                   const struct kdtree_query *query, struct best *best)
{
    if (!node->any_enabled || !may_improve(query, node->corner, best))
        return;
    if (node->children[0]) {
        bool second_first = node->children[1]->corner[query->objective] <
                            node->children[0]->corner[query->objective];

        search(tree, node->children[second_first], query, best);
        search(tree, node->children[!second_first], query, best);
        return;
    }
    for (size_t i = 0; i < node->count; i++) {
        size_t point = tree->order[node->first + i];
        int64_t values[KDTREE_MAX_COORDINATES];

        if (tree->leaves[point])
            continue;
        read_point(tree, point, values);
        if (may_improve(query, values, best) && query->accepts(query->context, point))
            *best = (struct best){point, values[query->objective]};
    }
}

size_t kdtree_find(const struct kdtree *tree, const struct kdtree_query *query)
{
    struct best best = {KDTREE_NONE};

    search(tree, tree->root, query, &best);
    return best.point;
}
