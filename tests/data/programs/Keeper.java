import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.zip.Deflater;

/** Usage: Keeper MODE SECONDS [STATUS]. Each of 50 steps a second makes garbage, and may keep some. */
public final class Keeper {
    private static final Map<String, byte[]> SESSIONS = new HashMap<>();
    private static final List<Object> KEPT = new ArrayList<>();
    private static volatile Object latest;

    static final class Plugin {}

    private static final class Loader extends ClassLoader {
        Class<?> define(byte[] code) {
            return defineClass("Keeper$Plugin", code, 0, code.length);
        }
    }

    public static void main(String[] args) throws Exception {
        byte[] plugin = Keeper.class.getResourceAsStream("Keeper$Plugin.class").readAllBytes();
        List<byte[]> local = new ArrayList<>();
        for (int step = 0; step < Integer.parseInt(args[1]) * 50; step++) {
            for (int i = 0; i < 50; i++) latest = new byte[16 << 10];
            switch (args[0]) {
                case "heap": SESSIONS.put("secret-" + step, new byte[100_000]); break;
                case "local": local.add(new byte[200_000]); break;
                case "direct": KEPT.add(ByteBuffer.allocateDirect(200_000)); break;
                case "deflaters": if (step % 2 == 0) KEPT.add(deflater()); break;
                case "threads": startWorker("poller-" + step); break;
                case "classes": for (int i = 0; i < 40; i++) KEPT.add(new Loader().define(plugin)); break;
                case "huge": if (step == 75) latest = new byte[1 << 30]; break;
                case "survived": if (step == 75) new Thread(() -> latest = fill()).start(); break;
                case "many-deflaters": for (int i = 0; i < 5; i++) KEPT.add(deflater()); break;
            }
            Thread.sleep(20);
        }
        System.exit(args.length > 2 ? Integer.parseInt(args[2]) : local.size() * 0);
    }

    private static final class Input {
        static final byte[] BYTES = new byte[70_000];
    }

    private static Deflater deflater() {
        Deflater deflater = new Deflater();
        deflater.setInput(Input.BYTES);
        deflater.deflate(new byte[1000]);
        return deflater;
    }

    private static Object fill() {
        return new byte[1 << 30];
    }

    private static void startWorker(String name) {
        Thread worker = new Thread(() -> {
            while (true) java.util.concurrent.locks.LockSupport.park();
        }, name);
        worker.setDaemon(true);
        worker.start();
    }
}
