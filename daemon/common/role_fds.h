/* The descriptors that every `ovd --role` process is started with. */
#pragma once

/* A socket to the parent. */
#define ROLE_SOCKET_FD 3

/* A pipe that nothing is written to. The child is killed when the parent's end of it closes. */
#define ROLE_LIFELINE_FD 4
