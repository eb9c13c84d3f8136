/* The main function of each kind of child. Each returns the process's exit status. */
#pragma once

int role_probe(void);
int role_compiler(void);
int role_planner(void);
int role_executor(void);
int role_trial(void);
int role_store(void);
