/* Linked with all of the supervisor and none of the roles, for test_layers.py. It is never run. */
int main(void)
{
    return 0;
}
