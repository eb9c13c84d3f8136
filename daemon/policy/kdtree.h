/* A k-d tree, for finding the least of the points that lie below some bound in every coordinate. */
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
    bool splits_last[KDTREE_MAX_COORDINATES]; /* only points that the others cannot tell apart */
};

struct kdtree_query {
    int objective; /* the coordinate to be least */
    /* False if no point can do whose every coordinate is at least that of `corner`. */
    bool (*may_contain)(void *context, const int64_t *corner);
    bool (*accepts)(void *context, size_t point);
    void *context;
};

/* It is laid out for all the points, but a search sees only those that have been enabled. */
struct kdtree *kdtree_new(const struct kdtree_points *points);
void kdtree_free(struct kdtree *tree);
void kdtree_enable(struct kdtree *tree, size_t point);

/* KDTREE_NONE if no point is accepted. */
size_t kdtree_find(const struct kdtree *tree, const struct kdtree_query *query);
