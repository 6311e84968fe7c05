#include "postgres.h"

int
main(void)
{
	puts(common());
	return 0;
}
