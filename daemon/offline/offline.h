#pragma once

/* Answers ovctl's requests that need no daemon, until it closes the socket. See offline.proto. */
int offline_serve(void);
