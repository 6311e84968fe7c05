/* Functions whose cost is known. With -DDIVIDE, mix() divides by a value that is only known at run time. */
#include "postgres.h"
#include "fmgr.h"

PG_MODULE_MAGIC;
PG_FUNCTION_INFO_V1(planted);
PG_FUNCTION_INFO_V1(off_the_clock);

static volatile uint64 divisor = 1;

static pg_noinline uint64
mix(uint64 value, int turns)
{
	while (turns-- > 0)
	{
		value = value * 6364136223846793005U + turns;
#ifdef DIVIDE
		value /= divisor;
#endif
	}
	return value;
}

static pg_noinline uint64
steady(uint64 value, int turns)
{
	while (turns-- > 0)
		value = (value ^ (value >> 7)) * 31 + turns;
	return value;
}

Datum
planted(PG_FUNCTION_ARGS)
{
	int			turns = PG_GETARG_INT32(0);

	PG_RETURN_INT64(steady(mix(divisor, turns), 4 * turns) >> 1);
}

Datum
off_the_clock(PG_FUNCTION_ARGS)
{
	uint64		value = divisor;

	for (int turns = PG_GETARG_INT32(0); turns > 0; turns--)
		value = value * value + turns;
	PG_RETURN_INT64(value >> 1);
}
