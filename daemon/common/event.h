/* The kinds of event. They are stored, and appear on the wire and in JSON, so they never change. */
#pragma once

#define EVENT_START "start"
#define EVENT_STOP "stop"
#define EVENT_CRASH "crash"
#define EVENT_DENIAL "denial"
#define EVENT_DENIAL_REMOVED "denial_removed"
#define EVENT_DENIAL_EXPIRED "denial_expired"
#define EVENT_IMPORT "import"
#define EVENT_FAULT "fault"
#define EVENT_FAULT_CLEARED "fault_cleared"
#define EVENT_EXECUTOR_RESTART "executor_restart"
#define EVENT_DEVICE_UNHEALTHY "device_unhealthy"
#define EVENT_RELOAD "reload"
#define EVENT_RELOAD_FAILED "reload_failed"
#define EVENT_OVERRIDE "override"
#define EVENT_STATE "state"
#define EVENT_SOCKET "socket"
