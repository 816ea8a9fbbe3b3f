/* Holds 8 MB until its input ends. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *volatile kept;

int main(void) {
    kept = memset(malloc(8000000), 1, 8000000);
    return getchar() != EOF;
}
