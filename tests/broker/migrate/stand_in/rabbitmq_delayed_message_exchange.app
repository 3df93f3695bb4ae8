{application, rabbitmq_delayed_message_exchange,
 [{description, "A stand-in for the delayed-message plugin"},
  {vsn, "0.0.0"},
  {modules, [rabbit_delayed_message, rabbit_exchange_type_delayed_message]},
  {applications, [kernel, stdlib, rabbit]}]}.
