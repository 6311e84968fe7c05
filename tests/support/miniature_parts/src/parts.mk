libcommon.a: common.o
	ar crs $@ $^

postgres: main.o page.o plain.o ../common/libcommon.a
	$(CC) $^ -o $@

client: client.o | ../common/libcommon.a
	$(CC) client.o ../common/libcommon.a -o $@
