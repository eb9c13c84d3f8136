#include "daemon/store/journal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "proto/frame.h"

static char *make_id(uint64_t serial, char id[STORE_ID_BYTES])
{
    snprintf(id, STORE_ID_BYTES, "%016" PRIx64, serial);
    return id;
}

Ovd__Event *journal_next(struct journal *journal, uint64_t after)
{
    char id[STORE_ID_BYTES];

    return store_next(journal->store, "", make_id(after, id));
}

static void drop_oldest(struct journal *journal)
{
    Ovd__Event *oldest = journal_next(journal, 0);
    char id[STORE_ID_BYTES];

    if (oldest)
        store_remove(journal->store, make_id(oldest->serial, id), false);
    journal->count--;
    frame_free(oldest);
}

static void on_event(void *context, const char *kind, const char *subject, const char *line)
{
    struct journal *journal = context;
    char id[STORE_ID_BYTES], about[JOURNAL_TEXT_BYTES], message[JOURNAL_TEXT_BYTES];
    Ovd__Event event = OVD__EVENT__INIT;
    struct timespec now;

    /* Serials come from the clock, so that the serial of an event lost in a crash is not reused. */
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t now_us = (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
    event.serial = journal->serial = now_us > journal->serial ? now_us : journal->serial + 1;
    event.created = now.tv_sec;
    event.kind = (char *)kind;
    event.subject = text_copy_clean(about, sizeof about, subject);
    event.message = text_copy_clean(message, sizeof message, line);
    journal->count++;
    while (journal->count > JOURNAL_MAX_EVENTS)
        drop_oldest(journal);
    store_put(journal->store, make_id(event.serial, id), &event.base, true);
}

void journal_begin(struct journal *journal)
{
    bool stopped = true;

    for (Ovd__Event *event; (event = journal_next(journal, journal->serial)); frame_free(event)) {
        journal->serial = event->serial;
        journal->count++;
        stopped = strcmp(event->kind, EVENT_STOP) == 0;
    }
    log_observe(on_event, journal);
    if (!stopped)
        log_event("warning", EVENT_CRASH, "",
                  "the last daemon to use this state folder left no record of stopping");
}

void journal_end(void)
{
    log_event("info", EVENT_STOP, "", "stopping");
    log_observe(NULL, NULL);
}
