import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/**
 * A program for RabbitMQ's Java client, written for the delayed message plugin.
 *
 * <pre>
 * java -cp amqp-client.jar:slf4j-api.jar Reminders.java amqp://guest:guest@127.0.0.1:5672/%2f
 * </pre>
 */
public final class Reminders {
  private static final long[] DELAYS_MS = {1500, 500};

  /** Takes the broker's address, or the gateway's if the broker has no shim. */
  public static void main(String[] args) throws Exception {
    ConnectionFactory factory = new ConnectionFactory();
    factory.setUri(args[0]);
    try (Connection connection = factory.newConnection()) {
      Channel channel = connection.createChannel();
      channel.exchangeDeclare(
          "reminders", "x-delayed-message", true, false, Map.of("x-delayed-type", "direct"));
      channel.queueDeclare("reminders.java", true, false, false, null);
      channel.queueBind("reminders.java", "reminders", "java");
      channel.confirmSelect();

      BlockingQueue<Delivery> inbox = new LinkedBlockingQueue<>();
      channel.basicConsume("reminders.java", true, (tag, message) -> inbox.add(message), tag -> {});

      long startMs = System.currentTimeMillis();
      for (long delayMs : DELAYS_MS) {
        AMQP.BasicProperties delayed =
            new AMQP.BasicProperties.Builder()
                .deliveryMode(2)
                .headers(Map.of("x-delay", delayMs))
                .build();
        byte[] body = ("due in " + delayMs + " ms").getBytes(UTF_8);
        channel.basicPublish("reminders", "java", delayed, body);
      }
      channel.waitForConfirmsOrDie();

      for (int i = 0; i < DELAYS_MS.length; i++) {
        Delivery message = inbox.take();
        System.out.printf(
            "%s, came after %s ms with x-delay %s%n",
            new String(message.getBody(), UTF_8),
            System.currentTimeMillis() - startMs,
            message.getProperties().getHeaders().get("x-delay"));
      }
    }
  }
}
