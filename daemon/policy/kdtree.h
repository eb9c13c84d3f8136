/*
 * A k-d tree. Among the points that lie below a bound in every coordinate, it finds the one that is
 * least in a chosen coordinate.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KDTREE_MAX_COORDINATES 192
#define KDTREE_NONE SIZE_MAX

/* Points are numbered from 0. */
struct kdtree_points {
    size_t count;
    int coordinates;
    int64_t (*coordinate)(const void *context, size_t point, int which);
    const void *context;
    /* Coordinates to split on only when no other coordinate separates the points. */
    bool splits_last[KDTREE_MAX_COORDINATES];
};

struct kdtree_query {
    int objective; /* the coordinate to minimise */
    /* Returns false to skip a subtree. `corner` has the minimum of each coordinate in it. */
    bool (*may_contain)(void *context, const int64_t *corner);
    bool (*accepts)(void *context, size_t point);
    void *context;
};

/* The tree is built over all the points, but a search sees only those that have been enabled. */
struct kdtree *kdtree_new(const struct kdtree_points *points);
void kdtree_free(struct kdtree *tree);
void kdtree_enable(struct kdtree *tree, size_t point);

/* Returns the accepted point with the least objective, or KDTREE_NONE. */
size_t kdtree_find(const struct kdtree *tree, const struct kdtree_query *query);
