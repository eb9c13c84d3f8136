#include "daemon/denials/archive.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "daemon/store/state_lock.h"

#define PATIENCE_MS 5000

struct keeping {
    uv_work_t work;
    struct archive *archive;
    const struct override *override;
    struct error error;
    struct keeping *next; /* they are written one at a time, so as to block only one thread */
};

/* A later denial makes up for any file that a crash left out. */
static void write_files(uv_work_t *work)
{
    struct keeping *keeping = (struct keeping *)work;
    const struct override *override = keeping->override;
    char *folder = alloc_format("%s/%s", keeping->archive->folder, override->hash);

    if (!state_lock_confirm(NULL, &keeping->error) &&
        !file_make_folders(folder, 0700, &keeping->error))
        override_write(override, folder, &keeping->error);
    free(folder);
}

static void on_written(uv_work_t *work, int status)
{
    struct keeping *keeping = (struct keeping *)work;
    struct archive *archive = keeping->archive;

    (void)status;
    if (keeping->error.code)
        log_warn("the files of %s are not kept: %s", keeping->override->name,
                 keeping->error.message);
    if (keeping->next)
        uv_queue_work(archive->loop, &keeping->next->work, write_files, on_written);
    free(keeping);
    archive->writing--;
    archive->written(archive->context);
}

void archive_keep(struct archive *archive, const struct override *override)
{
    struct keeping *keeping = alloc_zeroed(1, sizeof *keeping);

    keeping->archive = archive;
    keeping->override = override;
    if (archive->writing++) {
        archive->last->next = keeping;
    } else {
        archive->patience_ns = clock_after_ms(PATIENCE_MS);
        uv_queue_work(archive->loop, &keeping->work, write_files, on_written);
    }
    archive->last = keeping;
}

uint64_t archive_busy_until_ns(const struct archive *archive)
{
    return archive->writing && clock_now_ns() < archive->patience_ns ? archive->patience_ns : 0;
}
