.SECONDARY:

libcommon.a: common.o
	ar crs $@ $^

objfiles.txt: main.o page.o plain.o
	echo $^ >$@

postgres: objfiles.txt ../common/libcommon.a
	$(CC) $$(cat $<) ../common/libcommon.a -o $@

client: client.o | ../common/libcommon.a
	$(CC) client.o ../common/libcommon.a -o $@
