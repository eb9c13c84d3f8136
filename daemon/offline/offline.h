/* `ovd --role offline`: the process that ovctl starts for commands that work without a daemon. */
#pragma once

/* Answers the requests of offline.proto until ovctl closes the socket. Returns an exit status. */
int offline_serve(void);
