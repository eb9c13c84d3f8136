/*
 * Says which calls `audit: auto` checks: the first calls of each class, and then a sample that
 * takes a bounded share of each device's time. A class is named by the id of its proof, so it is of
 * one variant on one model of device. Nothing is stored: after a restart every class is new.
 */
#pragma once

#include "base/lru_table.h"
#include "daemon/children/machine.h"

#define AUDIT_FIRST_CALLS 8

/* The calls between two samples. It is random, so that no layer of a model is always passed by. */
#define AUDIT_MIN_GAP_CALLS 50
#define AUDIT_MAX_GAP_CALLS 150

/*
 * A device's budget for audits grows by one part in this many of the time that passes, and holds at
 * most AUDIT_BUDGET_MS. Samples spend it. So do the first calls of a class whose audit has failed
 * or has taken over AUDIT_SLOW_MS.
 */
#define AUDIT_TIME_PARTS 20
#define AUDIT_BUDGET_MS 100
#define AUDIT_SLOW_MS 1000

/* Past this many, the least recently called class is forgotten. */
#define AUDIT_MAX_CLASSES 16384

struct audit_schedule {
    struct lru_table classes;
    uint64_t in_debt_until_ns[MACHINE_MAX_DEVICES];
};

/* The schedule must be zeroed already, and must not move afterwards. */
void audit_schedule_init(struct audit_schedule *schedule);

/* Counts a call. Once a class is due, it stays so until audit_schedule_record. */
bool audit_schedule_is_due(struct audit_schedule *schedule, const char *class_id, int device,
                           uint64_t now_ns);

enum audit_end { AUDIT_COMPLETED, AUDIT_ABANDONED, AUDIT_TIMED_OUT };

void audit_schedule_record(struct audit_schedule *schedule, const char *class_id, int device,
                           enum audit_end end, uint64_t started_ns, uint64_t ended_ns);

/* How long the class's last audit took to complete or to time out. 0 if there was none. */
uint64_t audit_schedule_duration_ns(struct audit_schedule *schedule, const char *class_id);

/*
 * Notes a mismatch that did not repeat, and starts the class's first calls again. True if the
 * variant has had one before, in any class.
 */
bool audit_schedule_note_mismatch(struct audit_schedule *schedule, const char *class_id);

/* Forgets every class of this class's variant. */
void audit_schedule_forget_variant(struct audit_schedule *schedule, const char *class_id);
