#include "daemon/requests/ban_impact.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "proto/frame.h"

void traffic_find(const struct activity *activity, const char *override,
                  const struct op_filter *pattern, Ovd__Denials *reply)
{
    const struct activity_row *row;
    char class[SHAPE_TEXT_BYTES];

    reply->traffic = alloc_zeroed(activity->count, sizeof(Ovd__Traffic *));
    TAILQ_FOREACH (row, &activity->rows, link) {
        const struct activity_server *server = activity_find_server(row, override);
        enum pattern_cover cover = server ? pattern_covers(pattern, &row->class) : COVERS_NONE;

        if (cover == COVERS_NONE)
            continue;

        Ovd__Traffic *traffic = reply->traffic[reply->n_traffic++] =
            alloc_zeroed(1, sizeof *traffic);
        ovd__traffic__init(traffic);
        traffic->op = alloc_string(row->class.op->name);
        traffic->shape_class = alloc_string(shape_format(&row->class, class));
        traffic->calls = server->calls;
        traffic->seen = server->seen;
        traffic->partly = cover == COVERS_SOME;
    }
}

void traffic_free(Ovd__Denials *reply)
{
    for (size_t i = 0; i < reply->n_traffic; i++)
        frame_free(reply->traffic[i]);
    free(reply->traffic);
}
